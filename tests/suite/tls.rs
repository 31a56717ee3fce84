//! TLS on every topology, and its options.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::json;
use tempfile::TempDir;
use tower_stampede::{Store, StoreBuilder};

use crate::support::*;

/// Keeps its own certificate, and one that it issued with its key, in files.
struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

impl Authority {
    fn issuing_for(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "authority");
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new([name.into()]);
        let certificate = params.unwrap().signed_by(&key, &issuer).unwrap().pem();
        let folder = tempfile::tempdir().unwrap();
        for (name, pem) in
            [("cert", certificate), ("key", key.serialize_pem()), ("ca-cert", issuer.pem())]
        {
            std::fs::write(folder.path().join(name), pem).unwrap();
        }
        Self { issuer, folder }
    }

    fn file(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    /// For a server that speaks only TLS, and wants a client certificate.
    fn redis_lines(&self) -> String {
        let files =
            ["cert", "key", "ca-cert"].map(|name| format!("tls-{name}-file {}\n", self.file(name)));
        files.concat() + "port 0\ntls-port {port}\ntls-replication yes\ntls-cluster yes"
    }

    fn identified(&self, url: &str) -> StoreBuilder {
        let [certificate, key] =
            ["cert", "key"].map(|name| std::fs::read(self.file(name)).unwrap());
        Store::builder(&url.replacen("redis", "rediss", 1)).client_certificate(certificate, key)
    }

    fn trusted(&self, url: &str) -> StoreBuilder {
        self.identified(url).root_certificates(self.issuer.pem())
    }
}

async fn exercise_two(store: StoreBuilder) {
    exercise(&[store.clone(), store].map(|store| store.build().unwrap()), "test").await;
}

async fn refusal(store: StoreBuilder) -> String {
    store.build().unwrap().check().await.unwrap_err().to_string()
}

#[tokio::test]
async fn tls_with_a_custom_authority_and_a_client_certificate() {
    let authority = Authority::issuing_for("127.0.0.1");
    let redis = Redis::configured(&authority.redis_lines(), &[]).await;
    exercise_two(authority.trusted(&redis.url())).await;

    let anonymous = Store::builder(&format!("rediss://127.0.0.1:{}", redis.port));
    assert!(
        anonymous.root_certificates(authority.issuer.pem()).build().unwrap().check().await.is_err()
    );
    let stranger = Authority::issuing_for("127.0.0.1").issuer.pem();
    let why = refusal(authority.identified(&redis.url()).root_certificates(stranger)).await;
    assert!(why.contains("certificate"), "{why}");
    assert!(
        rustls::crypto::CryptoProvider::get_default().is_none(),
        "that is the program's to choose"
    );
}

#[tokio::test]
async fn tls_with_sentinel() {
    let authority = Authority::issuing_for("127.0.0.1");
    let servers = Sentinels::configured(&authority.redis_lines()).await;
    exercise_two(authority.trusted(&servers.url())).await;
}

#[tokio::test]
async fn tls_with_a_cluster_whose_certificate_has_a_name() {
    let authority = Authority::issuing_for("redis.example");
    let cluster = Cluster::configured(&authority.redis_lines()).await;
    exercise_two(authority.trusted(&cluster.url()).tls_server_name("redis.example")).await;
}

#[tokio::test]
async fn each_dangerous_option_skips_only_its_own_check() {
    let authority = Authority::issuing_for("redis.example");
    let redis = Redis::configured(&authority.redis_lines(), &[]).await;
    let trusted = authority.trusted(&redis.url());
    let untrusted = authority.identified(&redis.url());
    for store in [
        trusted.clone(),
        trusted.clone().tls_server_name("other.example"),
        untrusted.clone().danger_accept_invalid_hostnames(true),
    ] {
        let why = refusal(store).await;
        assert!(why.contains("certificate"), "{why}");
    }
    for store in [
        trusted.danger_accept_invalid_hostnames(true),
        untrusted.danger_accept_invalid_certificates(true),
        authority.identified(&format!("{}/#insecure", redis.url())),
    ] {
        assert_eq!(store.build().unwrap().check().await, Ok(()));
    }
}

#[tokio::test]
async fn a_configuration_and_the_tool_name_files() {
    let authority = Authority::issuing_for("redis.example");
    let lines = authority.redis_lines() + "\nuser app on >hunter2 ~* &* +@all";
    let redis = Redis::configured(&lines, &[]).await;
    std::fs::write(authority.file("password"), "hunter2\r\n").unwrap();
    let url = format!("valkeys://app@127.0.0.1:{}", redis.port);
    let options = [
        ("password_file", authority.file("password")),
        ("root_certificates_file", authority.file("ca-cert")),
        ("client_certificate_file", authority.file("cert")),
        ("client_key_file", authority.file("key")),
        ("tls_server_name", "redis.example".to_owned()),
    ];
    let mut settings = json!({ "url": url });
    let mut flags = String::new();
    for (name, value) in options {
        flags += &format!("--{} {value} ", name.replace('_', "-"));
        settings[name] = value.into();
    }
    exercise_two(serde_json::from_value(settings.clone()).unwrap()).await;
    assert_eq!(crate::cli::stampede(&url, &format!("{flags} check")).await.0, 0);

    settings["client_key_file"] = authority.file("absent").into();
    let why =
        serde_json::from_value::<StoreBuilder>(settings).unwrap().build().unwrap_err().to_string();
    assert!(why.contains("`client_key_file`") && why.contains("absent"), "{why}");
}

#[tokio::test]
async fn a_version_1_certificate_is_accepted_unchecked_or_named_as_the_cause() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/version-1.pem");
    let pem = include_str!("version-1.pem");
    let files = ["cert", "key", "ca-cert"].map(|name| format!("tls-{name}-file {file}\n")).concat();
    for version in ["TLSv1.2", "TLSv1.3"] {
        let lines = format!("{files}port 0\ntls-port {{port}}\ntls-protocols {version}");
        let redis = Redis::configured(&format!("{lines}\ntls-auth-clients optional"), &[]).await;
        let url = format!("rediss://127.0.0.1:{}", redis.port);
        let insecure = Store::builder(&format!("{url}#insecure"));
        assert_eq!(insecure.clone().build().unwrap().check().await, Ok(()));

        let why = refusal(Store::builder(&url).root_certificates(pem)).await;
        assert!(why.contains("version 1") && why.contains("#insecure"), "{why}");

        redis.run("CONFIG SET tls-auth-clients yes");
        assert_eq!(insecure.client_certificate(pem, pem).build().unwrap().check().await, Ok(()));
    }
}

#[tokio::test]
async fn each_new_connection_reads_the_certificate_files_again() {
    let old = Authority::issuing_for("127.0.0.1");
    let new = Authority::issuing_for("127.0.0.1");
    let mut redis = Redis::configured(&old.redis_lines(), &[]).await;
    let settings = json!({
        "url": format!("rediss://127.0.0.1:{}", redis.port),
        "root_certificates_file": old.file("ca-cert"),
        "client_certificate_file": old.file("cert"),
        "client_key_file": old.file("key"),
    });
    let store = serde_json::from_value::<StoreBuilder>(settings).unwrap().build().unwrap();
    store.check().await.unwrap();
    let fails_with =
        async |text| store.check().await.is_err_and(|why| why.to_string().contains(text));

    std::fs::remove_file(old.file("key")).unwrap();
    redis.run("CLIENT KILL TYPE normal");
    let path = old.file("key");
    until("it names the setting", async || fails_with("`client_key_file`").await).await;
    until("it names the file", async || fails_with(&path).await).await;

    std::fs::copy(new.file("key"), old.file("key")).unwrap();
    until("it names the mismatch", async || fails_with("KeyMismatch").await).await;

    for name in ["cert", "ca-cert"] {
        std::fs::copy(new.file(name), old.file(name)).unwrap();
    }
    redis.restart().await;
    until("it connects with the new files", async || store.check().await.is_ok()).await;
}
