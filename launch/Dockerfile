# The environment for `launch --on=kubernetes`. Your code is sent at each launch, so only a
# change of packages needs a new image. In a clone:
#   docker build -f launch/Dockerfile -t dist-train .
FROM python:3.11-slim

# The gpu extra brings CUDA and NCCL as wheels. --build-arg EXTRAS= makes a CPU image, and
# EXTRAS=[gpu,hub] adds KerasHub.
ARG EXTRAS=[gpu]
COPY pyproject.toml constraints.txt README.md /source/
COPY dist_train /source/dist_train
# KerasHub needs an older Keras than the pinned one, so pip then chooses Keras and TensorFlow.
RUN case "$EXTRAS" in *hub*) sed -i -E '/^(keras|tensorflow|tensorboard)==/d' /source/constraints.txt;; esac \
 && pip install --no-cache-dir -c /source/constraints.txt "/source${EXTRAS}" && rm -r /source

RUN useradd --create-home --uid 1000 trainer
USER trainer
WORKDIR /home/trainer
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENTRYPOINT ["dist-train"]
