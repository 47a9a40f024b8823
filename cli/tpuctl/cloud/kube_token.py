"""The credential plugin of our kubeconfig entries: a token of the application default credentials."""

import json
import signal
import sys

PLUGIN_API = "client.authentication.k8s.io/v1beta1"


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches it with its caller, who does the talking.
    from tpuctl.cloud.apis import fresh_credentials
    from tpuctl.spec.errors import TpuctlError

    try:
        found = fresh_credentials()
    except TpuctlError as error:
        sys.exit(str(error))
    status = {"token": found.token, "expirationTimestamp": f"{found.expiry:%Y-%m-%dT%H:%M:%SZ}"}
    print(json.dumps({"apiVersion": PLUGIN_API, "kind": "ExecCredential", "status": status}))


if __name__ == "__main__":
    main()
