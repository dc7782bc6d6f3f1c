import pytest
from support.processes import run_script

import softub
from softub._coord import Url

A, B = ("a", 2379, False), ("b", 2, False)


@pytest.mark.parametrize(
    ("text", "members"),
    [
        ("a", [A]),
        ("a:2379", [A]),
        ("HTTP://a/", [A]),
        (" http://a:2379\r\n", [A]),
        ("https://a", [("a", 2379, True)]),
        ("http://[::1]:2", [("::1", 2, False)]),
        ("a;b:2", [A, B]),
        ("etcd://a,b:2", [A, B]),
        ("etcd://a;b:2", [A, B]),
        ("http://a, http://b:2", [A, B]),
        ("etcd://https://a,http://b:2", [("a", 2379, True), B]),
        ("etcd://a,b:2?cacert=ca.pem", [("a", 2379, True), ("b", 2, True)]),
        ("redis://a", [("a", 6379, False)]),
        ("rediss://b:2/3", [("b", 2, True)]),
    ],
)
def test_each_spelling_names_its_servers_in_any_process(text, members, monkeypatch):
    url = Url.parse(text)
    assert list(url.members) == members
    monkeypatch.chdir("/")
    assert Url.parse(url.text, "file") == url


def test_text_with_no_scheme_is_a_file_or_a_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old:1").touch()
    for text in ("a", "sub/a:1", "old:1", "./a:1"):
        assert Url.parse(text, "file").text == str(tmp_path / text)
    assert Url.parse("./a").text == str(tmp_path / "a")
    for text in ("a,b:2", "a:2379,b:2/", "a:2379/,b:2 "):
        assert Url.parse(text, "file").members == (A, B)
    assert Url.parse("a:1", "redis").kind == "Redis"


@pytest.mark.parametrize(
    ("text", "password", "shown"),
    [
        ("http://me:sesame%40%25@a", "sesame@%", "http://a"),
        ("etcd://me:sesame@/?,;#@a,b:2", "sesame@/?,;#", "etcd://a,b:2"),
        ("http://me:sesame@a,http://me:sesame@b", "sesame", "http://a,http://b"),
        (" etcd://me:sesame@a", "sesame", "etcd://a"),
        ("me:sesame/@a", "sesame/", "http://a"),
        ("rediss://me:sesame@a/1?cacert=x", "sesame", "rediss://a/1"),
    ],
)
def test_a_password_is_kept_and_not_shown(text, password, shown):
    url = Url.parse(Url.parse(text, "file").text)
    assert (url.user, url.password, url.shown) == ("me", password, shown)
    assert "sesame" not in repr(url)


def test_variables_give_what_the_url_leaves_out(monkeypatch):
    for name, value in {"USERNAME": "me", "PASSWORD": "sesame", "DB_INDEX": "4"}.items():
        monkeypatch.setenv(f"MC_REDIS_{name}", value)
    monkeypatch.setenv("SOFTUB_ETCD_PASSWORD", "barley")
    found = map(Url.parse, ("redis://a", "redis://you:own@a/1", "etcd://you@a"))
    assert [(url.user, url.password, url.database) for url in found] == [
        ("me", "sesame", 4),
        ("you", "own", 1),
        ("you", "barley", 0),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ftp://me:sesame@a",
        "localhost:port",
        "localhost/v3",
        "http://me:sesame",
        "http://me:sesame@",
        "http://a,,b",
        "http://a?password=sesame",
        "http://me:sesame@a,http://you:sesame@b",
        "http://a,redis://b",
        "redis://a,b",
        "redis://a/sesame",
    ],
)
def test_a_bad_url_is_refused(text):
    with pytest.raises(softub.InvalidSetting, match="http://HOST:PORT") as caught:
        Url.parse(text)
    assert "sesame" not in str(caught.value)
    assert caught.value.__suppress_context__


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("etcd//me:sesame@a:2379", "before its @"),
        ("redis://a?password=open@sesame", "before its @"),
        ("a:6379,password=sesame", "malformed host"),
        ("a:2379/sesame", "a path"),
        ("etdc://me:sesame@a", "unknown scheme"),
    ],
)
def test_a_mistyped_url_is_not_taken_for_a_file(text, cause):
    with pytest.raises(softub.InvalidSetting, match=cause) as caught:
        Url.parse(text, "file")
    assert "sesame" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["etcd", "redis"])
def test_only_its_own_store_needs_an_extra(extra, tmp_path):
    source = """
        import sys
        sys.modules["urllib3"] = sys.modules["redis"] = None
        from softub.memory import Pool
        Pool(store=sys.argv[1]).close()
        print("opened")
        Pool(store=sys.argv[2])
    """
    done = run_script(source, tmp_path / "pool.db", f"{extra}://127.0.0.1:1")
    assert done.stdout == "opened\n"
    assert f"pip install 'softub[{extra}]'" in done.stderr
