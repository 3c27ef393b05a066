version: v2
lint:
  use:
    - STANDARD
    - COMMENT_ENUM
    - COMMENT_MESSAGE
    - COMMENT_RPC
    - COMMENT_SERVICE
  except:
    # The services are called Admission, Placement and Ledger, with no suffix.
    - SERVICE_SUFFIX
breaking:
  use:
    - PACKAGE
