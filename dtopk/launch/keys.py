"""The key of a cluster, which every party proves that it has by mutual TLS."""

from datetime import UTC, datetime, timedelta

from distributed import Security

# Dask's own temporary certificate begins now, which a host whose clock is behind would refuse.
_VALID_FROM = datetime(2000, 1, 1, tzinfo=UTC)
_LIFETIME = timedelta(days=365)


def new_keys() -> tuple[str, str]:
    """A self-signed certificate and its private key, as PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=dtopk")
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=_VALID_FROM,
        not_valid_after=datetime.now(UTC) + _LIFETIME,
    ).sign(key, SHA256())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return certificate.public_bytes(Encoding.PEM).decode(), private.decode()


def security_of(certificate: str, key: str) -> Security:
    keys: dict[str, str] = {}
    for role in ("client", "scheduler", "worker"):
        keys |= {f"tls_{role}_cert": certificate, f"tls_{role}_key": key}
    return Security(require_encryption=True, tls_ca_file=certificate, **keys)
