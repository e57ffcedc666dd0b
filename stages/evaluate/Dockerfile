ARG BASE_IMAGE=localhost/splatlabel/base-torch-cpu
FROM ${BASE_IMAGE}
# Open3D links these although it opens no window.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libegl1 libgl1 libidn2-0 libudev1 libusb-1.0-0 libx11-6 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt
RUN --mount=type=secret,id=ca --mount=type=cache,target=/root/.cache install-python -r pyproject.toml --extra evaluate
COPY --from=localhost/splatlabel/package / /
USER 10001:10001
ENTRYPOINT ["python", "-m", "splatlabel.stages.evaluate"]
