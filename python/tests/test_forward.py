import asyncio
import http.server
import threading

import aenv
import pytest

PORT = 9000


@pytest.fixture(scope="module")
def trainer():
    """Sends the first half of a reply, and the second only once it is asked for `/go`."""
    go = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            if self.path == "/stream":
                self.wfile.write(b"first\n")
                go.wait(60)
            go.set()
            self.wfile.write(b"x" * 3_000_000 if self.path == "/large" else b"last\n")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address
        server.shutdown()


def get(path):
    return f"curl -sSN http://127.0.0.1:{PORT}/{path}"


def test_a_run_without_internet_calls_its_trainer_and_gets_a_stream(template, trainer):
    with aenv.Run("forwarded") as run, aenv.ReverseForward(run, PORT, trainer):
        sandbox = aenv.Sandbox.start(template, run=run.name, allow_internet_access=False)
        script = f"{get('stream')} | {{ read a; echo $a; {get('go')}; cat; }}"
        assert sandbox.exec(script, time_limit=30).text == "first\nlast\nlast\n"
        assert sandbox.exec(f"{get('large')} | wc -c").text.strip() == "3000000"


def test_a_forward_of_one_sandbox_reaches_its_fork_and_refuses_a_bad_port(sandbox, trainer):
    async def main():
        async with aenv.ReverseForward(sandbox, PORT, trainer):
            [child] = aenv.Sandbox.from_checkpoint(sandbox.checkpoint())
            return child.exec(get("go")).text

    assert asyncio.run(main()) == "last\n"
    with pytest.raises(aenv.RequestError, match="port 0"), aenv.ReverseForward(sandbox, 0):
        pass
