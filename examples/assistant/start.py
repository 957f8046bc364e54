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
def tiny_model(engines: Path, folder: Path) -> Iterator[str]:
    """SmolLM2 with 135M parameters, on an Ollama of its own. It shows the stages at work, and answers badly."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = engines / "ollama/bin/ollama"
    env = {"PATH": os.environ["PATH"], "HOME": str(folder.absolute()), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_NUM_PARALLEL": "2", "OLLAMA_CONTEXT_LENGTH": "2048"}
    threads = max(1, (os.cpu_count() or 1) // 2)  # the stages need cores too
    (modelfile := folder / "Modelfile").write_text(MODELFILE.format(model=engines / "model", threads=threads))
    with (folder / "ollama.log").open("w") as log:
        quiet = {"env": env, "stdout": log, "stderr": log}
        with subprocess.Popen([program, "serve"], start_new_session=True, **quiet) as server:
            try:
                while subprocess.run([program, "list"], check=False, **quiet).returncode and server.poll() is None:
                    time.sleep(0.2)
                subprocess.run([program, "create", "smol", "--quantize", "q8_0", "-f", modelfile], check=True, **quiet)
                yield f"http://127.0.0.1:{port}"
            finally:
                server.terminate()


def main() -> int:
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
    (folder := options.folder).mkdir(parents=True, exist_ok=True)
    if code := subprocess.call([*TRILEMMA, "index", options.docs, "--out", folder / "index"], stdout=sys.stderr):
        return code
    with contextlib.nullcontext(options.upstream) if options.upstream else tiny_model(options.engines, folder) as url:
        text = (HERE / "gateway.toml").read_text().replace('"http://127.0.0.1:11434"', json.dumps(url))
        (settings := folder / "gateway.toml").write_text(text.replace('"smol"', json.dumps(options.model or "smol")))
        print(HINT.format(url=f"http://127.0.0.1:{options.port}", folder=folder), file=sys.stderr)
        with subprocess.Popen([*TRILEMMA, "serve", settings, "--port", options.port]) as gateway:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the gateway too
            signal.signal(signal.SIGTERM, lambda *_: gateway.terminate())
            return gateway.wait()


if __name__ == "__main__":
    sys.exit(main())
