# From the repository's root: docker build -f deploy/Dockerfile -t sidegate .
FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --release --locked --bin sidegate \
    && install -s target/release/sidegate /sidegate \
    && mkdir /state

# The build's glibc and libgcc, and the public authorities. It has no shell.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /sidegate /usr/local/bin/sidegate
COPY --from=build /source/LICENSE /usr/share/doc/sidegate/LICENSE
# A new named volume takes its owner from this folder.
COPY --from=build --chown=65532:65532 /state /var/lib/sidegate
ENV SIDEGATE_STATE_DIR=/var/lib/sidegate
# A number, since Kubernetes cannot tell from a name that it is not root.
USER 65532:65532
EXPOSE 8090 7600 7601
# It follows SIDEGATE_OPS_LISTEN, which a control plane must therefore be given.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["sidegate", "probe", "--live"]
ENTRYPOINT ["sidegate"]
CMD ["up", "--listen", "0.0.0.0:8090"]
