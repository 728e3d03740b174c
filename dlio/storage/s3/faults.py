"""A request that failed: whether to make it again, and how to say what happened."""

from botocore.parsers import ResponseParserError, RestXMLParser

from dlio.storage.objects.client import AttemptError
from dlio.storage.s3.access import Access

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_CODES = ("RequestTimeout", "SlowDown", "InternalError", "ConditionalRequestConflict", "IncompleteBody")
_WRONG_REGION = ("PermanentRedirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")


class FaultError(AttemptError):
    """`status` is 0 where no whole answer came. Its words may hold secrets: show only what `explain` returns."""

    def __init__(self, words: str, status: int = 0, code: str = "", *, lasting: bool = False) -> None:
        super().__init__()
        self.words = words
        self.status = status
        self.code = code
        self.transient = not lasting and (not status or status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES)
        self.missing = status == 404 and code in ("", "NoSuchKey")
        self.denied = status == 403 and code in ("", "AccessDenied")  # and not for bad keys, as far as it says

    @classmethod
    def answered(cls, status: int, body: bytes) -> "FaultError":
        """Return the failure that a server's answer describes. The body of a proxy's answer may be anything."""
        try:
            said = RestXMLParser().parse({"status_code": max(status, 301), "headers": {}, "body": body}, None)["Error"]
        except (ResponseParserError, KeyError):
            said = {}
        code = str(said.get("Code") or "")
        if code.isdigit():  # botocore repeats the status where the server gave no code.
            return cls("", status)
        return cls(str(said.get("Message") or ""), status, code)

    @classmethod
    def stalled(cls, seconds: float) -> "FaultError":
        return cls(f"stalled: nothing came for {seconds:g} s, which is storage.stall_timeout", lasting=True)

    def explain(self, access: Access, section: str, attempts: int) -> str:
        """Return the cause and the remedy. `section` holds the store's options."""
        words, code = (
            " ".join(access.without_secrets(text).split())[:200].rstrip(".") for text in (self.words, self.code)
        )
        answer = f"{access.server} answered {self.status} {code}".rstrip()
        if words:
            answer += f" ({words})"
        if self.transient:
            cause = answer if self.status else f"{access.server}: {words}"
            return (
                f"{cause}, at attempt {attempts} of {attempts}. Check the server, or raise {section}.s3_max_attempts."
            )
        if not self.status:
            return f"{access.server}: {words}. Check the server and {section}.endpoint_url."
        if self.code == "NoSuchBucket":
            return f"{access.server} has no bucket named {access.bucket}. Create it, or correct its name."
        if self.missing:
            return f"there is no such object at {access.server}."
        if self.status in (301, 307) or self.code in _WRONG_REGION:
            return f"{answer}. Check {section}.region, which is {access.region}."
        if self.status in (401, 403) or "Token" in self.code:
            return f"{answer}. Check the keys, which came from {access.keys_from}, and what they may do."
        return f"{answer}."


class UntrustedError(FaultError):
    """The server's certificate was not accepted."""

    def __init__(self, words: str) -> None:
        super().__init__(words, lasting=True)

    def explain(self, access: Access, section: str, attempts: int) -> str:
        return f"{access.server}: {self.words}. Name its authority in AWS_CA_BUNDLE, or in the profile's ca_bundle."
