# The container that holds a pod's namespaces. The context is the folder with a static catatonit.
FROM scratch
COPY catatonit /pause
ENTRYPOINT ["/pause", "-P"]
