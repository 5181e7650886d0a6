# Adds the supervisor to a vLLM image, which then takes the same `docker run` arguments as before:
#   docker build -t vllm-supervisor --build-arg BASE_IMAGE=vllm/vllm-openai:v0.32.0 .
# An SGLang image takes a whole command, and so does this one:
#   docker build -t sglang-supervisor --target sglang --build-arg BASE_IMAGE=lmsysorg/sglang:v1.0.1 .
ARG BASE_IMAGE=vllm/vllm-openai:v0.32.0

FROM ${BASE_IMAGE} AS build
USER root
COPY pyproject.toml README.md LICENSE /source/
COPY supervisor /source/supervisor
COPY deploy/docker/install.sh /source/
RUN sh /source/install.sh /source /out

FROM ${BASE_IMAGE} AS supervised
COPY --from=build /out/ /
ENV STATE_DIRECTORY=/var/lib/vllm-supervisor
VOLUME /var/lib/vllm-supervisor
# The check uses the control socket, so it works with any --port. The start period is the default
# of startup-timeout.
HEALTHCHECK --interval=30s --timeout=20s --start-period=2h --retries=3 \
  CMD ["vllm-supervisor", "status", "--check"]

FROM supervised AS sglang
EXPOSE 30000 31000
ENTRYPOINT ["vllm-supervisor", "run", "--"]
CMD []

FROM supervised AS vllm
EXPOSE 8000 9000
ENTRYPOINT ["vllm-supervisor", "serve"]
CMD []
