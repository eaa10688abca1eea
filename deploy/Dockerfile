# An image of a release archive. The build context is the folder that holds the archive:
#
#     scripts/release && docker build --tag tallygrid --file deploy/Dockerfile target/dist
#
# The archive needs only a glibc at least as new as that of the machine that built it.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS unpacked
ARG ARCHIVE=tallygrid-*-linux.tar.gz
ADD ${ARCHIVE} /archive/
RUN mv --no-target-directory /archive/* /unpacked && mkdir /empty

FROM ${BASE}
COPY --from=unpacked /unpacked /opt/tallygrid
# A new volume takes its owner from the folder that it is mounted on.
COPY --from=unpacked --chown=65532:65532 /empty /var/lib/tallygrid
ENV PATH=/opt/tallygrid/bin:$PATH
USER 65532:65532
WORKDIR /var/lib/tallygrid
EXPOSE 7400
ENTRYPOINT ["tallygrid"]
CMD ["--help"]
