FROM python:3.11-slim AS build
RUN python -m venv /opt/moorage
COPY . /source
RUN /opt/moorage/bin/pip install --no-cache-dir --constraint /source/requirements.lock /source

FROM python:3.11-slim
RUN useradd --uid 10001 --create-home moorage
COPY --from=build /opt/moorage /opt/moorage
ENV PATH=/opt/moorage/bin:$PATH
USER 10001
ENTRYPOINT ["moorage"]
CMD ["--help"]
