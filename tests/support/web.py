"""Plain HTTP requests."""

import urllib.error
import urllib.request

HOSTILE = "<script>alert(1)</script>\x1b[2J\n[red]x"


def get(url, token=None, context=None, **headers):
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    try:
        with opener.open(urllib.request.Request(url, headers=headers), timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
