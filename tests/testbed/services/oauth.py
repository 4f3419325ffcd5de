"""Kafka and RabbitMQ, set to validate the tokens of an issuer."""

from pathlib import Path

from testbed import issuer
from testbed.maven import libraries
from testbed.services.kafka import KafkaService
from testbed.services.rabbitmq import RabbitMqService

OAUTHBEARER = "org.apache.kafka.common.security.oauthbearer"


class OAuthKafka(KafkaService):
    """Its two SASL listeners take only tokens, and end a session when its token expires."""

    def __init__(self, folder: Path, trusted: issuer.Issuer) -> None:
        super().__init__(folder)
        self.keys_url = trusted.public_keys().as_uri()

    def prepare(self) -> dict[str, str]:
        settings = super().prepare()
        self.java[-1] += f":{libraries('jose4j', 'org.bitbucket.b_c:jose4j:0.9.7')}/*"
        self.java.insert(1, f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={self.keys_url}")
        lines = [
            "connections.max.reauth.ms=3600000",
            "sasl.oauthbearer.clock.skew.seconds=0",
            "sasl.oauthbearer.expected.audience=kafka,https://localhost",
            f"sasl.oauthbearer.expected.issuer={issuer.NAME}",
            f"sasl.oauthbearer.jwks.endpoint.url={self.keys_url}",
        ]
        for listener in ["listener.name.sasl_plaintext", "listener.name.sasl_ssl"]:
            own = f"{listener}.oauthbearer.sasl"
            lines += [
                f"{listener}.sasl.enabled.mechanisms=OAUTHBEARER",
                f"{own}.jaas.config={OAUTHBEARER}.OAuthBearerLoginModule required;",
                f"{own}.server.callback.handler.class="
                f"{OAUTHBEARER}.OAuthBearerValidatorCallbackHandler",
            ]
        with self.properties.open("a") as file:
            file.write("\n".join(lines) + "\n")
        return settings


class OAuthRabbitMq(RabbitMqService):
    """It takes tokens beside its own user's password."""

    def __init__(self, folder: Path, trusted: issuer.Issuer) -> None:
        super().__init__(folder)
        self.public_key = trusted.key.as_pem(private=False)

    def prepare(self) -> dict[str, str]:
        settings = super().prepare()
        (self.folder / "issuer.pem").write_bytes(self.public_key)
        (self.folder / "plugins").write_text("[rabbitmq_auth_backend_oauth2].\n")
        with (self.folder / "rabbitmq.conf").open("a") as file:
            file.write(
                "auth_backends.1 = oauth2\n"
                "auth_backends.2 = internal\n"
                "auth_oauth2.resource_server_id = rabbitmq\n"
                f"auth_oauth2.signing_keys.one = {self.folder / 'issuer.pem'}\n"
            )
        return settings
