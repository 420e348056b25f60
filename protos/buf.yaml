version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # Clients call splitserve.v1.Inference, not InferenceService.
    - SERVICE_SUFFIX
breaking:
  use:
    - FILE
