"""Headless Chromium, driven over its DevTools pipe."""

import json
import os
import subprocess
from dataclasses import dataclass
from itertools import count

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --remote-debugging-pipe"
)


@dataclass
class Visit:
    requests: list[str]
    """For anything but the page itself and what is inside it."""
    errors: list[str]


class Browser:
    def __init__(self, program, folder):
        flags = [*FLAGS.split(), f"--user-data-dir={folder}"]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            flags.append("--no-sandbox")  # Root cannot start it otherwise.
        # It reads commands from descriptor 3 and answers on 4.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", program, *flags]
        self._process = subprocess.Popen(shell, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._ids, self._unread, self._events, self._session = count(1), b"", [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def open(self, path, width=1200):
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **screen)
        self._events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self._seen("Page.loadEventFired"):
            self._events.append(self._read())
        self.evaluate("new Promise(requestAnimationFrame)")
        urls = [event["request"]["url"] for event in self._seen("Network.requestWillBeSent")]
        faults = ("Log.entryAdded", "Runtime.exceptionThrown", "Runtime.consoleAPICalled")
        return Visit(
            [url for url in urls if url != path.as_uri() and not url.startswith("data:")],
            [str(event) for method in faults for event in self._seen(method)],
        )

    def evaluate(self, code):
        found = self.call(
            "Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True
        )
        return found["result"]["value"]

    def call(self, method, **params):
        command = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._read()).get("id") != command["id"]:
            self._events.append(message)
        return message["result"]

    def close(self):
        self._process.terminate()
        self._process.communicate()

    def _seen(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    def _read(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1()
            assert more, "Chromium has exited."
            self._unread += more
        message, self._unread = self._unread.split(b"\0", 1)
        return json.loads(message)
