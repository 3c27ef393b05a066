FROM python:3.11-slim AS build
RUN python -m venv /opt/moorage
COPY . /source
# A service needs no sandbox, nor the packages with which that downloads and runs programs.
RUN /opt/moorage/bin/pip install --no-cache-dir --constraint /source/requirements.lock /source \
    && /opt/moorage/bin/pip uninstall --yes filelock platformdirs psutil py-rattler pip setuptools \
    && rm -r /opt/moorage/lib/python3*/site-packages/moorage_sandbox

FROM python:3.11-slim
COPY --from=build /opt/moorage /opt/moorage
ENV PATH=/opt/moorage/bin:$PATH HOME=/tmp
USER 10001
ENTRYPOINT ["moorage"]
CMD ["--help"]
