import pytest

PORT = 13857
MODES = {"rm": "-m 0", "rc": "-m 1", "um": "-m 2 -t 2", "rc-ot": "-m 3"}


@pytest.mark.parametrize("waiting", ["polling", "events"])
@pytest.mark.parametrize("mode", MODES)
def test_writes_reads_and_sends(sites, mode, waiting):
    here, there = sites
    command = f"urma_sample -d udma0 -p {PORT} {MODES[mode]} {'-e' if waiting == 'events' else ''}"
    server = here.start(command)
    server.await_listening(PORT)
    client = there.start(f"{command} -i {here.address}")
    output = client.finish()

    assert f"Msg read: hello,this is user {client.pid}\n" in output
    assert f"Response received: Send response from server {server.pid} " in output
    assert f"Msg received: Send message from user {client.pid} " in server.output
    # With events the server never ends: it joins a thread that waits without a timeout.
    if waiting == "polling":
        server.finish()
