"""What cannot run here is compared with what the cloud's own client sends."""

import json
from base64 import urlsafe_b64decode
from datetime import UTC, datetime
from urllib.parse import parse_qsl

import boto3
import pytest
from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
from azure import identity
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.httpsession import URLLib3Session

from testbed import logins, wait_until
from testbed.feed import consume, deliver, feed, trouble
from testbed.host import LOOPBACK, unique
from testbed.issuer import ASSERTION, CLIENT_ID, SECRET, TENANT
from testbed.parquet import read_changelog
from testbed.s3 import S3
from testbed.services.seaweedfs import BUCKET, SeaweedFsService

REGION = "eu-west-1"
KEYS = {"AWS_ACCESS_KEY_ID": "AKIDEXAMPLE", "AWS_SECRET_ACCESS_KEY": "hunter2+/secret"}
ACCOUNT = "forebay@acme.iam.gserviceaccount.com"


def check_connect(forebay, connection, expect=0):
    forebay.config(connections={"c": connection})
    done = forebay.cli("check", "--connect", expect=None)
    said = done.stdout + done.stderr
    assert (done.returncode != 0) == bool(expect) and "hunter2" not in said, said
    return said


def unpadded(text):
    return urlsafe_b64decode(text + "==").decode()


def kafka_login(forebay, issuer, auth):
    """The token, and the extensions."""
    with logins.noting(logins.kafka, issuer.certificates) as (port, noted):
        place = {"brokers": f"localhost:{port}", "tls": issuer.tls}
        said = check_connect(forebay, {"type": "kafka", **place, "auth": auth}, expect=1)
    assert "refused the token" in said, said
    fields = dict(it.split("=", 1) for it in noted[0].split("\x01")[1:] if it)
    return fields.pop("auth").removeprefix("Bearer "), fields


def postgres_login(forebay, auth, user="me"):
    with logins.noting(logins.postgres) as (port, noted):
        url = f"postgres://{user}@localhost:{port}/d?sslmode=disable"
        said = check_connect(forebay, {"type": "postgres", "url": url, "auth": auth}, expect=1)
        wait_until(lambda: noted)
    assert "refused the token" in said and noted[0] not in said
    return noted[0], port


@pytest.fixture(params=[{}, {"AWS_SESSION_TOKEN": "hunter2/session+=="}], ids=["user", "role"])
def signing_at(request, forebay, monkeypatch):
    """Gives Amazon's signers our keys, and the time of one of our URLs."""
    for name, value in (KEYS | request.param).items():
        monkeypatch.setenv(name, value)
        forebay.env[name] = value

    def set_clock(url):
        time = datetime.strptime(parts(url)[1]["X-Amz-Date"], "%Y%m%dT%H%M%SZ").replace(tzinfo=UTC)
        monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: time)

    return set_clock


def parts(url):
    place, _, query = url.partition("?")
    return place, dict(parse_qsl(query)) | {"User-Agent": ""}


def test_a_token_for_msk_is_that_of_amazons_signer(forebay, issuer, signing_at):
    ours = unpadded(kafka_login(forebay, issuer, {"type": "aws", "region": REGION})[0])
    signing_at(ours)
    assert parts(ours) == parts(unpadded(MSKAuthTokenProvider.generate_auth_token(REGION)[0]))


def test_a_token_for_rds_is_that_of_boto3(forebay, signing_at):
    ours, port = postgres_login(forebay, {"type": "aws", "region": REGION}, "a%40b%20c")
    signing_at(ours)
    rds = boto3.Session().client("rds", region_name=REGION, endpoint_url=f"http://{LOOPBACK}:1")
    assert ours == rds.generate_db_auth_token("localhost", port, "a@b c")


def test_confluents_extensions_go_with_the_token(forebay, issuer):
    extensions = {"logicalCluster": "lkc-1", "identityPoolId": "pool-2"}
    login = kafka_login(forebay, issuer, issuer.oauth(extensions=extensions))
    assert login == (issuer.issued[0], extensions)


@pytest.mark.parametrize("kind", ["secret", "workload", "managed", "user-assigned"])
def test_a_request_to_entra_is_that_of_microsofts_client(forebay, issuer, monkeypatch, kind):
    auth, variables = {"type": "azure", "tls": issuer.tls}, issuer.entra_variables()
    options = {"connection_verify": issuer.tls["ca_file"], "use_env_settings": False}
    tenant = {"authority": issuer.url, "disable_instance_discovery": True, **options}
    if kind == "workload":
        file = str(forebay.write("assertion", ASSERTION))
        ids = {"AZURE_TENANT_ID": TENANT, "AZURE_CLIENT_ID": CLIENT_ID}
        variables |= {"AZURE_FEDERATED_TOKEN_FILE": file, **ids}
    forebay.env.update(variables)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if kind == "secret":
        auth, theirs = (
            issuer.azure(),
            identity.ClientSecretCredential(TENANT, CLIENT_ID, SECRET, **tenant),
        )
    elif kind == "workload":
        theirs = identity.WorkloadIdentityCredential(**tenant)
    else:
        client = {"client_id": CLIENT_ID} if kind == "user-assigned" else {}
        auth, theirs = auth | client, identity.ManagedIdentityCredential(**client, **options)

    assert postgres_login(forebay, auth)[0] == issuer.issued[0]
    theirs.get_token("https://ossrdbms-aad.database.windows.net/.default")

    def essence(asked):
        # Their client also asks for what only its own cache needs.
        fields = {k: v for k, v in asked.fields.items() if k not in ["client_info", "claims"]}
        return asked.method, asked.path, fields, asked.headers.get("x-identity-header")

    assert essence(issuer.asked[0]) == essence(issuer.asked[-1])


def test_a_refusal_of_entra_names_the_issuer_and_no_secret(forebay, issuer):
    auth = issuer.azure(client_secret="hunter2 wrong+")
    said = check_connect(
        forebay, {"type": "eventhubs", "namespace": f"{LOOPBACK}:1", "auth": auth}, 1
    )
    assert f"the issuer at {issuer.url} refused to give a token (401" in said


def google(forebay, issuer, kind):
    """`auth` for a credentials file. The issuer's own key stands for the account's."""
    forebay.env["SSL_CERT_FILE"] = issuer.tls["ca_file"]
    keys = {
        "service_account": {
            "client_email": ACCOUNT,
            "private_key": issuer.key.as_pem(private=True).decode(),
            "private_key_id": "one",
            "project_id": "acme",
            "token_uri": f"{issuer.url}/token",
        },
        "external_account": {
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{issuer.url}/token",
            "credential_source": {"file": str(forebay.write("assertion", ASSERTION))},
        },
    }
    forebay.write("google.json", json.dumps({"type": kind, **keys[kind]}))
    return {"type": "google", "credentials_file": "google.json"}


def test_googles_kafka_gets_the_access_token_inside_one_that_names_the_account(forebay, issuer):
    token, _ = kafka_login(forebay, issuer, google(forebay, issuer, "service_account"))
    header, claims, access_token = map(unpadded, token.split("."))
    assert json.loads(header) == {"typ": "JWT", "alg": "GOOG_OAUTH2_TOKEN"}
    claims = json.loads(claims)
    assert (claims["sub"], claims["iss"], access_token) == (ACCOUNT, "Google", issuer.issued[0])
    assert claims["exp"] - claims["iat"] == pytest.approx(3600, abs=5)


def test_cloud_sql_gets_an_access_token_with_the_scope_to_log_in(forebay, issuer):
    password, _ = postgres_login(forebay, google(forebay, issuer, "service_account"))
    assert password == issuer.issued[0]
    assert "sqlservice.login" in issuer.claims(issuer.asked[0].fields["assertion"])["scope"]


@pytest.mark.parametrize("by", ["auth", "variable"])
def test_cloud_storage_takes_a_federations_credentials(forebay, issuer, gate, by):
    auth, gate.reply = google(forebay, issuer, "external_account"), b"<ListBucketResult/>"
    store = {"type": "store", "url": "gs://b", "options": {"base_url": gate.url}}
    forebay.env["GOOGLE_APPLICATION_CREDENTIALS"] = "google.json"
    check_connect(forebay, store | ({"auth": auth} if by == "auth" else {}))
    assert gate.admitted[0][0] == issuer.issued[0]


def test_azure_blob_takes_entras_token_and_names_its_outage(forebay, issuer, gate):
    gate.reply = b"<EnumerationResults><Blobs/></EnumerationResults>"
    options = {"account_name": "a", "endpoint": gate.url}
    store = {"type": "store", "url": "az://c", "options": options, "auth": issuer.azure()}
    check_connect(forebay, store)
    assert issuer.claims(gate.admitted[0][0])["aud"] == "https://storage.azure.com"
    issuer.outage = 503
    assert f"the issuer at {issuer.url} answered 503" in check_connect(forebay, store, 1)


def test_azure_blob_takes_a_connection_string(forebay, azure_blob):
    settings = azure_blob.settings
    text = f"AccountName={settings['ACCOUNT']};AccountKey={settings['KEY']};"
    text += f"BlobEndpoint={azure_blob.url};"
    store = azure_blob.connection() | {"options": {"connection_string": text}}
    consume(forebay, "s:lake", connections={"s": store})
    assert deliver(forebay, [{"id": 1}])["delivered"] == 1
    assert any(name.endswith(".parquet") for name in azure_blob.names())


def write_profile(forebay, settings, secret=None):
    key = f"aws_access_key_id={settings['ACCESS_KEY_ID']}"
    text = f"[lake]\n{key}\naws_secret_access_key={secret or settings['SECRET_ACCESS_KEY']}\n"
    forebay.env["AWS_SHARED_CREDENTIALS_FILE"] = str(forebay.write("credentials", text))


def test_s3_reads_a_profiles_new_keys_without_a_restart(forebay, s3, tmp_path):
    write_profile(forebay, s3.settings, "hunter2-expired")
    store = s3.connection() | {"options": {"endpoint": s3.url}}
    auth = {"type": "aws", "profile": "lake"}
    consume(forebay, "s:lake", connections={"s": store | {"auth": auth}}, batch={"ttl": 0})
    file = forebay.write("credentials", "[lake]\naws_secret_access_key hunter2")
    forebay.start()
    feed(forebay, [{"id": 1}])
    assert "hunter2" not in str(trouble(forebay, f"{file} has a line that is neither"))
    write_profile(forebay, s3.settings, "hunter2-expired")
    trouble(forebay, "403")
    write_profile(forebay, s3.settings)
    forebay.write("credentials", file.read_text().encode("utf-16"))
    forebay.wait_for("c", delivered=1, dead_letters=0)
    assert read_changelog(s3.download(tmp_path / "copy") / "lake", "id") == [{"id": 1}]


@pytest.mark.parametrize("place", ["auth", "options"])
def test_s3_assumes_a_role_and_does_not_go_on_without_it(forebay, sqs, place):
    # The stand-in for SQS is one for S3 and STS too.
    s3, sent = S3(sqs.settings), bytearray()
    proxy = sqs.proxy()
    proxy.loses_reply = sent.extend
    store, role = s3.connection(proxy), {"role_arn": "arn:aws:iam::123456789012:role/writer"}
    store[place] = store.get(place, {"type": "aws"}) | role
    assert "AWS's issuer" in check_connect(forebay, store, 1)
    forebay.env["AWS_ENDPOINT_URL_STS"] = s3.url
    check_connect(forebay, store)
    assert b"Credential=ASIA" in sent and b"Credential=testing" not in sent


def test_sqs_assumes_a_role_and_signs_with_a_profiles_new_keys(forebay, sqs):
    queue, proxy, sent = sqs.create(), sqs.proxy(), bytearray()
    proxy.loses_reply = sent.extend
    role = {"type": "aws", "role_arn": "arn:aws:iam::123456789012:role/writer"}
    assert "AWS's issuer" in check_connect(forebay, sqs.connection() | {"auth": role}, 1)
    forebay.env["AWS_ENDPOINT_URL_STS"] = sqs.url
    check_connect(forebay, sqs.connection() | {"auth": role})

    connection = {"type": "sqs", "endpoint": sqs.url_via(proxy), "region": "us-east-1"}
    connections = {"sqs": connection | {"profile": "lake"}}
    write_profile(forebay, {"ACCESS_KEY_ID": "FIRST"}, "x")
    consume(forebay, queue.target, connections=connections, batch={"ttl": 0})
    forebay.start()

    def signs_with(key):
        feed(forebay, [{"id": 1}])
        return f"Credential={key}/".encode() in sent

    wait_until(lambda: signs_with("FIRST"))
    write_profile(forebay, {"ACCESS_KEY_ID": "SECOND"}, "x")
    wait_until(lambda: signs_with("SECOND"))


def test_sigv4_passes_a_real_catalog_and_its_keys_serve_for_the_files(
    forebay, tools, start_service
):
    settings, name = start_service(SeaweedFsService).settings, f"{unique('n')}.t"
    auth = {"type": "aws", "profile": "lake", "region": "us-east-1", "signing_name": "s3"}
    place = {"url": settings["URL"], "warehouse": f"s3://{BUCKET}"}
    lake = {"type": "iceberg", **place, "auth": auth, "options": {"endpoint": settings["ENDPOINT"]}}
    consume(forebay, f"lake:{name}", connections={"lake": lake})

    write_profile(forebay, settings, "hunter2-wrong")
    refused = forebay.cli("check", "--connect", expect=1)
    assert "the catalog" in refused.stdout + refused.stderr
    write_profile(forebay, settings)
    for first in [0, 3]:
        deliver(forebay, [{"id": first + n} for n in range(3)])

    # Amazon's signer asks where the table is, and pyiceberg reads it.
    request = AWSRequest("GET", f"{settings['URL']}/v1/{BUCKET}/namespaces/{name[:-2]}/tables/t")
    keys = [settings["ACCESS_KEY_ID"], settings["SECRET_ACCESS_KEY"]]
    S3SigV4Auth(Credentials(*keys), "s3", "us-east-1").add_auth(request)
    location = json.loads(URLLib3Session().send(request.prepare()).text)["metadata-location"]
    options = dict(zip(["s3.access-key-id", "s3.secret-access-key"], keys, strict=True))
    options |= {"s3.endpoint": settings["ENDPOINT"], "s3.region": "us-east-1"}
    code = """
        from pyiceberg.table import StaticTable
        StaticTable.from_metadata(location, options).scan().to_arrow()["id"].to_pylist()
    """
    assert sorted(tools.run(code, location=location, options=options)) == list(range(6))
