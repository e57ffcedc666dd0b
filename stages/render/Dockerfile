ARG BASE_IMAGE=localhost/splatlabel/base-gsplat-cuda
FROM ${BASE_IMAGE}
RUN --mount=type=secret,id=ca --mount=type=cache,target=/root/.cache install-python -r pyproject.toml --extra render
COPY --from=localhost/splatlabel/package / /
USER 10001:10001
ENTRYPOINT ["python", "-m", "splatlabel.stages.render"]
