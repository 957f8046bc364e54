# The gateway. UNTESTED: CI has no Docker engine, so this file has never been built. docs/reference/gateway.md shows its use.
FROM python:3.12-slim AS build
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
# For assistants, build with --build-arg EXTRAS=pipeline,mcp,bedrock,vertex.
ARG EXTRAS=gateway,bedrock,vertex
RUN python -m venv /opt/trilemma && /opt/trilemma/bin/pip install --no-cache-dir "/source[$EXTRAS]"

FROM python:3.12-slim
COPY --from=build /opt/trilemma /opt/trilemma
ENV PATH=/opt/trilemma/bin:$PATH HF_HOME=/data/models
RUN useradd --uid 10001 trilemma && install -d -o trilemma /data
USER 10001
# The settings, the keys, the budgets and the runs all live here.
WORKDIR /data
VOLUME /data
EXPOSE 8080
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz', timeout=3)"]
ENTRYPOINT ["trilemma"]
CMD ["serve", "gateway.toml", "--host", "0.0.0.0", "--port", "8080"]
