ARG BASE_IMAGE=localhost/splatlabel/base-rerun
FROM ${BASE_IMAGE}
RUN --mount=type=secret,id=ca --mount=type=cache,target=/root/.cache install-python -r pyproject.toml --extra publish
COPY --from=localhost/splatlabel/package / /
USER 10001:10001
ENTRYPOINT ["python", "-m", "splatlabel.stages.publish"]
