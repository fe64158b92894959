"""Bans an address for an hour: TOKEN=... python3 ban.py URL ADDRESS REASON"""

import json
import os
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def ban(control: str, token: str, address: str, reason: str) -> list[str]:
    """Returns the names of the sidecars that do not enforce the ban yet."""
    body = {"targets": [address], "duration": "1h", "reason": reason}
    request = Request(
        f"{control}/api/v1/bans",
        data=json.dumps(body).encode(),
        headers={"Authorization": f"Bearer {token}"},
    )
    with urlopen(request, timeout=10) as answer:
        enforcement = json.load(answer)["enforcement"]
    return [sidecar["name"] for sidecar in enforcement["lagging"]]


if __name__ == "__main__":
    if len(sys.argv) != 4 or "TOKEN" not in os.environ:
        sys.exit(__doc__)
    try:
        lagging = ban(sys.argv[1], os.environ["TOKEN"], sys.argv[2], sys.argv[3])
    except HTTPError as error:
        sys.exit(f"{error.code}: {error.read().decode()}")
    print(f"Stored; not in force yet on {', '.join(lagging)}" if lagging else "Banned")
