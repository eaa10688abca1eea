version: v2
lint:
  use:
    - STANDARD
    - COMMENT_SERVICE
  ignore:
    - grpc # gRPC's standard fixes these names
