from softub.hostdev import Model, scan


def test_a_scan_for_models_does_not_wait_for_a_nic(lab):
    lab.host(1)
    with lab.fabric.open("host0") as host, lab.fabric.open("host2") as device:
        Model().serve(device)
        arrived = lab.count("host1", "packets_received")
        assert [function.node for function in scan(host)] == ["host2"]
        # A scan would have sent it 7 messages, 4 times.
        assert lab.count("host1", "packets_received") - arrived < 28
