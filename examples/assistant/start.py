"""Indexes Trilemma's docs, and serves an assistant over them. `make assistant` sets up for this, and runs it."""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).absolute().parent
TRILEMMA = [sys.executable, "-m", "trilemma"]
# A model that Ollama converts itself has no chat template.
MODELFILE = '''FROM {model}
TEMPLATE """{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
PARAMETER stop <|im_end|>
PARAMETER num_thread {threads}
PARAMETER num_predict 200
'''
HINT = """
Once it serves, ask it:
  curl {url}/v1/chat/completions \\
    -d '{{"model": "docs", "messages": [{{"role": "user", "content": "How do I set a budget for a tenant?"}}]}}'
To see where the time went, give {folder}/runs/gateway to `trilemma report` or `trilemma explain`.
"""


@contextlib.contextmanager
def serve_tiny_model(engines: Path, folder: Path) -> Iterator[str]:
    """Serves SmolLM2-135M on a private Ollama, and yields its URL. It answers badly, but shows the stages at work."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ollama = engines / "ollama/bin/ollama"
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder.absolute()),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NUM_PARALLEL": "2",
        "OLLAMA_CONTEXT_LENGTH": "2048",
    }
    threads = max(1, (os.cpu_count() or 1) // 2)  # the assistant's stages need cores too
    modelfile = folder / "Modelfile"
    modelfile.write_text(MODELFILE.format(model=engines / "model", threads=threads))
    with (folder / "ollama.log").open("w") as log:
        options = {"env": environment, "stdout": log, "stderr": log}
        with subprocess.Popen([ollama, "serve"], start_new_session=True, **options) as server:
            try:
                while subprocess.call([ollama, "list"], **options) != 0 and server.poll() is None:
                    time.sleep(0.2)
                subprocess.check_call([ollama, "create", "smol", "--quantize", "q8_0", "-f", modelfile], **options)
                yield f"http://127.0.0.1:{port}"
            finally:
                server.terminate()


def serve_assistant(upstream: str, model: str, folder: Path, port: str) -> int:
    """Writes the gateway's settings for this model server, runs the gateway, and returns its exit code."""
    text = (HERE / "gateway.toml").read_text()
    text = text.replace('"http://127.0.0.1:11434"', json.dumps(upstream))
    text = text.replace('"smol"', json.dumps(model))
    settings = folder / "gateway.toml"
    settings.write_text(text)
    print(HINT.format(url=f"http://127.0.0.1:{port}", folder=folder), file=sys.stderr)
    with subprocess.Popen([*TRILEMMA, "serve", settings, "--port", port]) as gateway:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the gateway too
        signal.signal(signal.SIGTERM, lambda *_: gateway.terminate())
        return gateway.wait()


def main() -> int:
    """Indexes the docs, and serves the assistant until it is interrupted."""
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--upstream", metavar="URL", help="your model server")
    source.add_argument("--engines", type=Path, metavar="FOLDER", help="where scripts/install_engines.py put Ollama")
    parser.add_argument("--model", help="your server's name for its model")
    parser.add_argument("--docs", type=Path, default=HERE.parent.parent / "docs")
    parser.add_argument("--folder", type=Path, default=Path("runs/assistant"), help="for its index, settings and runs")
    parser.add_argument("--port", default="8080")
    options = parser.parse_args()
    if options.upstream and not options.model:
        parser.error("name the server's model too, as in: make assistant UPSTREAM=http://localhost:8000 MODEL=NAME")

    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    exit_code = subprocess.call([*TRILEMMA, "index", options.docs, "--out", folder / "index"], stdout=sys.stderr)
    if exit_code != 0:
        return exit_code
    if options.upstream:
        return serve_assistant(options.upstream, options.model, folder, options.port)
    with serve_tiny_model(options.engines, folder) as url:
        return serve_assistant(url, options.model or "smol", folder, options.port)


if __name__ == "__main__":
    sys.exit(main())
