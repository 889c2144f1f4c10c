# docker build -t darkserve .                    runs on an NVIDIA GPU; the host needs only the driver
# docker build -t darkserve:cpu --target cpu .

# On Arm, PyAV decodes on the GPU from version 19 on, which has no wheel for Python 3.11.
FROM python:3.13-slim-trixie AS base

FROM base AS build-cpu
WORKDIR /src
COPY . .
RUN python -m venv --without-pip /opt/darkserve
RUN pip --python /opt/darkserve install --no-cache-dir --constraint constraints.txt ".[video,heif,mqtt]"
# ONNX Runtime's library for C programs; its Python module has a copy built in.
RUN find /opt/darkserve -name "libonnxruntime.so.*" -delete

FROM build-cpu AS build-gpu
RUN pip --python /opt/darkserve install --no-cache-dir --constraint constraints.txt ".[cuda12]"
# A second build of NVRTC, and CuPy's optional sorting routines.
RUN find /opt/darkserve -type f \( -name "libnvrtc*.alt.so.*" -o -path "*/cupy/cuda/thrust.*.so" \) -delete

FROM base AS runtime
# On a Jetson, the GPU's device files belong to the group video.
RUN useradd --uid 10001 --groups video --create-home darkserve && install -d --owner darkserve /cache /data
USER 10001
WORKDIR /home/darkserve
ENV PATH=/opt/darkserve/bin:$PATH
ENV XDG_CACHE_HOME=/cache CUPY_CACHE_DIR=/cache/cupy DARKSERVE_HOST=0.0.0.0 DARKSERVE_PORT=8000
EXPOSE 8000
# The first start on a card compiles its kernels.
HEALTHCHECK --interval=10s --timeout=5s --start-period=180s CMD python -c "import os, http.client as h; c = h.HTTPConnection('127.0.0.1', int(os.environ['DARKSERVE_PORT'])); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"
ENTRYPOINT ["darkserve"]
CMD ["serve"]

FROM runtime AS cpu
COPY --from=build-cpu /opt/darkserve /opt/darkserve

FROM runtime AS gpu
COPY --from=build-gpu /opt/darkserve /opt/darkserve
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
# GKE mounts the driver here, and does not tell the dynamic linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
