import json
import os
import stat
import subprocess
import sys

import pytest
from support.homes import Home, pattern
from support.keys import KeyFile

import softub


def keygen(*args):
    command = [sys.executable, "-m", "softub", "keygen", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, umask=0)


def meet(a, b):
    with softub.open(key=a) as home, softub.open(key=b, path="wire", timeout=30) as user:
        user.ping(home.eid)


def test_keygen_makes_a_private_file_and_never_overwrites(tmp_path):
    first, second, link = (tmp_path / name for name in ("a", "b", "link"))
    made = keygen(first)
    text = first.read_text()
    assert stat.S_IMODE(first.stat().st_mode) == 0o600
    assert text.split()[-1] not in made.stdout + made.stderr
    meet(first, first)

    link.symlink_to(second)
    for taken in (first, link):
        refused = keygen(taken)
        assert (refused.returncode, "never overwritten" in refused.stderr) == (1, True)
    assert "1MiB to 64GiB" in keygen(second, "--rekey", "5").stderr
    assert (first.read_text(), second.exists()) == (text, False)

    assert json.loads(keygen(second, "--json").stdout)["key"] == str(second)
    with pytest.raises(softub.KeyMismatch):
        meet(first, second)


def test_a_program_is_given_the_keys_whole_path(key):
    command = [sys.executable, "-m", "softub", "run", "printenv", "SOFTUB_KEY"]
    variables = os.environ | {"SOFTUB_KEY": key.path.name}
    shown = subprocess.check_output(command, cwd=key.path.parent, env=variables, text=True)
    assert shown == f"{key}\n"


def test_the_variable_stands_in_for_the_argument(key, monkeypatch):
    monkeypatch.setenv("SOFTUB_KEY", str(key))
    meet(key, None)
    with pytest.raises(softub.KeyMismatch):
        meet(None, "")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(" = ", '\xa0= "').replace("\n", '"\n'),
        lambda text: text.upper().rstrip(),
        lambda text: "\n# staging\n\n" + text.replace(" = ", "\t=").replace("\n", "  # note\n "),
        lambda text: "\n".join(reversed(text.splitlines())),
    ],
)
def test_a_key_as_people_save_it(key, other_key, save):
    other_key.path.write_bytes(save(key.text).encode())
    meet(key, other_key)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: "", "no line for `version`"),
        (lambda text: text.split()[-1], "line 1 is not name = value"),
        (lambda text: text[:-2], "not 64 hexadecimal digits"),
        (lambda text: text[:-9] + "\n" + text[-9:], "line 5 is not"),
        (lambda text: text + text, "line 5 repeats"),
        (lambda text: text + f"{text.split()[-1]} = 1", "only version, cipher"),
        (lambda text: text.replace("version = 1", "version = 2"), "version 2.*upgrade"),
        (lambda text: text.replace("aes-256-gcm", text.split()[-1]), "aes-256-gcm or sm4-gcm"),
        (lambda text: text.replace("4GiB", text.split()[-1]), "1MiB to 64GiB"),
        (lambda text: text.encode("utf-16-le").decode(), "UTF-16"),
        (lambda text: text + "#" * 5000, "over 4096 bytes"),
    ],
)
def test_a_damaged_key_is_refused_without_showing_it(key, damage, cause):
    key.path.write_text(damage(key.text))
    with pytest.raises(softub.InvalidSetting, match=f"key='.*{cause}") as refusal:
        softub.open(key=key)
    assert key.secret.hex()[8:24] not in str(refusal.value)


def test_what_is_not_a_private_file_is_refused(key, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    key.path.chmod(0o644)
    for given, cause in [
        (key, "chmod 600"),
        (tmp_path / "absent", "No such file.*softub keygen"),
        (tmp_path, "not a file"),
        (tmp_path / "fifo", "not a file"),
        (key.secret.hex(), "path of a key file, not the secret"),
        (key.text, "path of a key file, not the secret"),
    ]:
        with pytest.raises(softub.InvalidSetting, match=cause) as refusal:
            softub.open(key=given)
        assert key.secret.hex()[:16] not in str(refusal.value)
    with pytest.raises(TypeError, match="path of a key file, not bytes"):
        softub.open(key=key.secret)


def test_a_secret_that_was_cut_or_mistyped_is_not_quoted(key):
    digits = key.secret.hex()
    for given in (digits[:-1], digits[:20], f"{digits[:32]} {digits[32:]}"):
        with pytest.raises(softub.InvalidSetting, match=r"^key takes the path[a-z ,]*$"):
            softub.open(key=given)


def test_sm4_works_or_is_refused_by_name(tmp_path):
    key = KeyFile(tmp_path / "sm4", "sm4-gcm")
    made = keygen(tmp_path / "made", "--cipher", "sm4-gcm")
    if made.returncode != 0:
        assert "has no sm4-gcm" in made.stderr
        assert not (tmp_path / "made").exists()
        with pytest.raises(softub.InvalidSetting, match=r"libcrypto, OpenSSL 3.*has no sm4-gcm"):
            softub.open(key=key)
        return
    home = Home(key=key)
    with home.device, softub.open(key=key, path="wire", timeout=30) as user:
        user.import_segment(home.grant()).write(pattern(1 << 20))
        assert home.peek() == pattern(1 << 20)
