"""Mooncake's HTTP metadata server: GET, PUT and DELETE of one value, at `?key=`."""

import base64
import ssl
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import quote

from softub._coord._metadata._interface import TIMEOUT, StoreError, StoreSilent
from softub._coord._metadata._url import Url

_MAX_VALUE = 1 << 20
# Mooncake's servers refuse to overwrite a key that has this word. Of two that race, one then fails.
_CREATE_ONLY = "rpc_meta/"
_ADVICE = {
    HTTPStatus.UNAUTHORIZED: "give a user and its password, as USER:PASSWORD@",
    HTTPStatus.NOT_FOUND: "check the URL's path, which is usually /metadata",
}


class HttpStore:
    """It has no lists, leases or transactions, so it serves only for engines' names."""

    def __init__(self, url: Url, root: str) -> None:
        self._url, self._root = url, root + _CREATE_ONLY
        self._headers = {"Content-Type": "application/json"}
        if url.user:
            login = base64.b64encode(f"{url.user}:{url.password}".encode()).decode()
            self._headers["Authorization"] = f"Basic {login}"
        self._tls: ssl.SSLContext | None = None
        if url.members[0].has_tls:
            try:
                self._tls = ssl.create_default_context(cafile=url.tls_files.get("cacert"))
                if "cert" in url.tls_files:
                    self._tls.load_cert_chain(url.tls_files["cert"], url.tls_files.get("key"))
            except OSError as error:
                advice = "check the files of ?cacert=FILE&cert=FILE&key=FILE"
                raise StoreError(self._problem(error, advice)) from None

    def get(self, key: str) -> str | None:
        return self._request("GET", key, may_refuse=HTTPStatus.NOT_FOUND)

    def replace(self, key: str, old: str | None, new: str | None) -> bool:
        """False unless it had the value `old`. Only creating a key is atomic."""
        if self.get(key) != old:
            return False
        if old is not None:
            self._request("DELETE", key, may_refuse=HTTPStatus.NOT_FOUND)
        if new is None:
            return True
        is_put = self._request("PUT", key, new, may_refuse=HTTPStatus.BAD_REQUEST) is not None
        if (found := self.get(key)) is None and not is_put:
            raise StoreError(self._problem("it refuses to store a value"))
        return found == new

    def _request(
        self, method: str, key: str, value: str | None = None, *, may_refuse: HTTPStatus
    ) -> str | None:
        """The answer's body, or None if its status is `may_refuse`."""
        host, port, _ = self._url.members[0]
        connection = (
            HTTPSConnection(host, port, timeout=TIMEOUT, context=self._tls)
            if self._tls
            else HTTPConnection(host, port, timeout=TIMEOUT)
        )
        target = f"/{quote(self._url.path, safe='/%')}?key={quote(self._root + key, safe='')}"
        try:
            with closing(connection):
                connection.request(method, target, value, self._headers)
                with connection.getresponse() as answer:
                    body = answer.read(_MAX_VALUE)
        except TimeoutError:
            raise StoreSilent(self._problem(f"no answer in {TIMEOUT:g} s")) from None
        except (OSError, UnicodeError) as error:
            raise StoreError(self._problem(error)) from None
        except HTTPException:
            raise StoreError(self._problem("its answer is not HTTP")) from None
        if answer.status == may_refuse:
            return None
        if not HTTPStatus.OK <= answer.status < HTTPStatus.MULTIPLE_CHOICES:
            advice = next((text for code, text in _ADVICE.items() if code == answer.status), "")
            raise StoreError(self._problem(f"status {answer.status} for a {method}", advice))
        return body.decode(errors="replace")

    def _problem(self, cause: object, advice: str = "") -> str:
        advice = advice or "check that mooncake_http_metadata_server serves that URL"
        return f"cannot use {self._url.shown} as an HTTP metadata server: {cause}; {advice}"
