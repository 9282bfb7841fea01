# One image for both roles: `fedgant serve` and `fedgant join`.
FROM python:3.11-slim

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# The dependencies get a layer of their own, so that editing the source does not reinstall torch.
COPY pyproject.toml /src/
RUN python -c "import tomllib; print(*tomllib.load(open('/src/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > /tmp/requirements.txt \
    && pip install --requirement /tmp/requirements.txt

COPY . /src
# /state is a tmpfs in Compose. When a container restarts, older runc gives that the mode of the
# folder beneath it (https://github.com/opencontainers/runc/pull/3916).
RUN pip install --no-deps /src \
    && useradd --uid 1000 --create-home fedgant \
    && install --directory --mode 1777 /runs /cache /state

# Named here so that the image also works under a user id that has no account in it.
ENV USER=fedgant XDG_CACHE_HOME=/cache MPLCONFIGDIR=/cache/matplotlib
USER 1000:1000
WORKDIR /home/fedgant
EXPOSE 50051 50052
ENTRYPOINT ["fedgant"]
CMD ["--help"]
