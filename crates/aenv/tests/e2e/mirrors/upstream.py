"""One package for each of pip, npm and apt, served on port 80. Each path asked for is printed."""

import hashlib
import http.server
import json
import subprocess
import tarfile
import zipfile
from pathlib import Path

WHEEL = "packages/greeting-1.0-py3-none-any.whl"
TARBALL = "npm/greeting/-/greeting-1.0.0.tgz"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


write("simple/greeting/index.html", f'<a href="http://127.0.0.3/{WHEEL}">greeting</a>')
Path("packages").mkdir()
with zipfile.ZipFile(WHEEL, "w") as wheel:
    wheel.writestr("greeting.py", "print('from pip')")
    about = "greeting-1.0.dist-info"
    wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
    wheel.writestr(
        f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    wheel.writestr(f"{about}/RECORD", "")

package = {"name": "greeting", "version": "1.0.0"}
version = {**package, "dist": {"tarball": f"http://127.0.0.2/{TARBALL}"}}
listing = {"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
write("npm/greeting/index.html", json.dumps(listing))
write("package/package.json", json.dumps(package))
write("package/said", "from npm\n")
Path(TARBALL).parent.mkdir()
with tarfile.open(TARBALL, "w:gz") as tar:
    tar.add("package")

control = "Package: greeting\nVersion: 1\nArchitecture: all\nMaintainer: -\nDescription: -\n"
write("tree/DEBIAN/control", control)
write("tree/opt/said", "from apt\n")
Path("debian").mkdir()
subprocess.run(["dpkg-deb", "-b", "tree", "debian/greeting.deb"], check=True, capture_output=True)
deb = Path("debian/greeting.deb").read_bytes()
place = f"Filename: ./greeting.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
write("debian/Packages", control + place)


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        print(self.path, flush=True)
        self.path += "/" * (self.path == "/npm/greeting")
        super().do_GET()


http.server.ThreadingHTTPServer(("", 80), Handler).serve_forever()
