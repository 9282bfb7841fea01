# One image for both roles: `fedgant serve` and `fedgant join`.
FROM python:3.11-slim

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# Another build of torch, for an older driver or card: see "GPUs" in docs/deployment.md.
ARG TORCH
ARG TORCH_INDEX
RUN if [ -n "$TORCH$TORCH_INDEX" ]; then \
        set -f && pip install ${TORCH:-torch} torchvision ${TORCH_INDEX:+--index-url "$TORCH_INDEX"}; \
    fi

# The dependencies get a layer of their own, so that editing the source does not reinstall torch.
COPY pyproject.toml /src/
RUN python -c "import tomllib; print(*tomllib.load(open('/src/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > /tmp/requirements.txt \
    && pip install --requirement /tmp/requirements.txt

COPY . /src
RUN pip install --no-deps /src \
    && useradd --uid 1000 --create-home fedgant \
    && install --directory --mode 1777 /runs /cache /state

# Named here so that the image also works under a user id that has no account in it.
ENV USER=fedgant XDG_CACHE_HOME=/cache MPLCONFIGDIR=/cache/matplotlib
# Otherwise torch would compile some CUDA operations with Triton, which needs a C compiler.
ENV TORCH_DISABLE_NATIVE_JIT=1
USER 1000:1000
WORKDIR /home/fedgant
EXPOSE 50051 50052
ENTRYPOINT ["fedgant"]
CMD ["--help"]
