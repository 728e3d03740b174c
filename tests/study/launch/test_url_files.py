import pytest

from dlio.errors import DlioError
from dlio.study.launch.url_files import read_bytes, write_text


def test_files_go_to_a_server_and_back(ftp, tmp_path, monkeypatch):
    (ftp.folder / "tables").mkdir()
    for text in ("first", "größe;2\r\n"):
        write_text(f"{ftp.url}/tables/all%20results.csv", text)
    assert {path.name: path.read_bytes() for path in (ftp.folder / "tables").iterdir()} == {
        "all results.csv": text.encode()
    }
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login admin password s3cret/@")
    (tmp_path / ".netrc").chmod(0o600)
    assert read_bytes(f"ftp://{ftp.server}/tables/all results.csv") == text.encode()


@pytest.mark.parametrize("action", [read_bytes, lambda url: write_text(url, "")])
@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("{url}/no/such.xml", "550"),
        ("{url}/a%0D%0ADELE b", "newline"),
        ("{url}", "should be a path"),
        ("ftp://admin:s3cret/@@{server}/a.xml", "%2F"),
        ("ftp://admin:s3cret#1@{server}/a.xml", "%23"),
        ("ftp://admin:[s3cret]@{server}/a.xml", "%5B"),
        ("ftp:/admin:s3cret@{server}/a.xml", "should be a path"),
        ("ftps://admin:s3cret@{server}/a.xml", "should be a path"),
    ],
)
def test_errors_show_no_password(ftp, action, url, message):
    with pytest.raises(DlioError, match=message) as error:
        action(url.format(**vars(ftp)))
    assert ftp.server in str(error.value)
    assert "s3cret" not in str(error.value)
