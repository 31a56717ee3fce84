//! Opens connections, whatever the topology.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::{FutureExt, select_ok, try_join};
use parking_lot::Mutex;
use redis::aio::{MultiplexedConnection, PubSub};
use redis::cluster::ClusterClientBuilder;
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::{TcpSettings, socket2::TcpKeepalive};
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, ErrorKind, IntoConnectionInfo,
    RedisConnectionInfo, RedisError, RedisResult,
};
use tokio::time::Instant;

use super::address::{Address, Login, Node, Topology};
use super::commands;
use crate::Error;
use crate::store::{Call, Reply};

pub(super) const CONNECT_LIMIT: Duration = Duration::from_secs(5);

/// A frozen node must not use up the whole limit of a connection to its cluster.
const CLUSTER_NODE_LIMIT: Duration = Duration::from_secs(1);

/// PEM text.
#[derive(Clone, Default)]
pub(in crate::store) struct Certificates {
    pub roots: Option<Vec<u8>>,
    pub client: Option<(Vec<u8>, Vec<u8>)>,
}

#[derive(Clone)]
enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

/// Two connections, so that renewals never queue behind large values.
#[derive(Clone)]
pub(super) struct Lanes {
    control: Connection,
    bulk: Connection,
}

impl Lanes {
    pub(super) async fn run(&self, call: &Call) -> RedisResult<Option<Reply>> {
        let lane = if commands::is_bulky(call) { &self.bulk } else { &self.control };
        match lane.clone() {
            Connection::Single(mut connection) => commands::run(call, &mut connection).await,
            Connection::Cluster(mut connection) => commands::run(call, &mut connection).await,
        }
    }
}

pub(super) struct Dialer {
    pub address: Address,
    /// The first node's, which carries the certificates to every other.
    template: ConnectionInfo,
    #[cfg(feature = "tls")]
    certificates: redis::TlsCertificates,
    /// The primary that a sentinel just announced. The others may not know it yet.
    announced: Mutex<Option<(Node, Instant)>>,
    next_node: AtomicUsize,
}

impl Dialer {
    pub(super) fn new(address: Address, certificates: Certificates) -> Result<Self, Error> {
        if !address.tls && (certificates.roots.is_some() || certificates.client.is_some()) {
            return Err(Error::invalid("url", "certificates need a `rediss` URL"));
        }
        if address.tls && cfg!(not(feature = "tls")) {
            return Err(Error::invalid("url", "`rediss` needs the crate's `tls` feature"));
        }
        let template = socket_address(&address.nodes[0], address.tls, None)
            .into_connection_info()
            .map_err(|error| Error::invalid("url", error))?
            .set_tcp_settings(tcp_settings());
        #[cfg(feature = "tls")]
        let (template, certificates) = with_tls(template, address.tls, certificates)?;
        Ok(Self {
            address,
            template,
            #[cfg(feature = "tls")]
            certificates,
            announced: Mutex::new(None),
            next_node: AtomicUsize::new(0),
        })
    }

    pub(super) async fn lanes(&self) -> RedisResult<Lanes> {
        let (control, bulk) = if self.address.topology == Topology::Cluster {
            try_join(self.cluster(), self.cluster()).await?
        } else {
            let client = self.data_client(&self.primary().await?)?;
            let (control, bulk) = try_join(connect(&client), connect(&client)).await?;
            (Connection::Single(control), Connection::Single(bulk))
        };
        Ok(Lanes { control, bulk })
    }

    /// A connection that hears the store's messages. In a cluster, any node will do.
    pub(super) async fn messages(&self) -> RedisResult<PubSub> {
        let node = match self.address.topology {
            Topology::Cluster => self.next_node().clone(),
            _ => self.primary().await?,
        };
        self.data_client(&node)?.get_async_pubsub().await
    }

    pub(super) async fn sentinel_messages(&self) -> RedisResult<PubSub> {
        self.sentinel(self.next_node()).await?.0.get_async_pubsub().await
    }

    /// Takes a `+switch-master` message, and says whether it is about our primary.
    pub(super) fn hear_switch(&self, message: &[u8]) -> bool {
        let Topology::Sentinel { name } = &self.address.topology else { return false };
        let message = String::from_utf8_lossy(message);
        let [about, _, _, host, port] = message.split(' ').collect::<Vec<_>>()[..] else {
            return false;
        };
        let Some(port) = port.parse().ok().filter(|_| about == name) else { return false };
        *self.announced.lock() = Some((Node::Tcp(host.to_owned(), port), Instant::now()));
        true
    }

    async fn primary(&self) -> RedisResult<Node> {
        let Topology::Sentinel { name } = &self.address.topology else {
            return Ok(self.address.nodes[0].clone());
        };
        let announced = self.announced.lock().clone();
        if let Some((node, _)) = announced.filter(|(_, when)| when.elapsed() < CONNECT_LIMIT) {
            return Ok(node);
        }
        let questions = self.address.nodes.iter().map(|node| self.ask_sentinel(node, name).boxed());
        Ok(select_ok(questions).await?.0)
    }

    async fn ask_sentinel(&self, node: &Node, name: &str) -> RedisResult<Node> {
        let (_, mut connection) = self.sentinel(node).await?;
        let mut question = redis::cmd("SENTINEL");
        question.arg("GET-MASTER-ADDR-BY-NAME").arg(name);
        match question.query_async(&mut connection).await? {
            Some((host, port)) => Ok(Node::Tcp(host, port)),
            None => Err(RedisError::from((
                ErrorKind::InvalidClientConfig,
                "the sentinels know no primary by that name",
                name.to_owned(),
            ))),
        }
    }

    /// Sentinels often have no password, and otherwise often the primary's.
    async fn sentinel(&self, node: &Node) -> RedisResult<(Client, MultiplexedConnection)> {
        let attempt = async |login| {
            let client = Client::open(self.info(node, login, 0))?;
            let connection = connect(&client).await?;
            RedisResult::Ok((client, connection))
        };
        match attempt(&self.address.sentinel_login).await {
            Err(error) if error.code() == Some("NOAUTH") => attempt(&self.address.login).await,
            result => result,
        }
    }

    async fn cluster(&self) -> RedisResult<Connection> {
        let seeds = self.address.nodes.iter().map(|node| self.info(node, &self.address.login, 0));
        let builder = ClusterClientBuilder::new(seeds)
            .connection_timeout(CLUSTER_NODE_LIMIT)
            .response_timeout(CONNECT_LIMIT)
            .tcp_settings(tcp_settings())
            // Short pauses let a call ride out the migration of its slot.
            .retries(8)
            .min_retry_wait(5)
            .max_retry_wait(25);
        #[cfg(feature = "tls")]
        let builder =
            if self.address.tls { builder.certs(self.certificates.clone()) } else { builder };
        let mut connection = builder.build()?.get_async_connection().await?;
        // This goes to every primary, so a cluster with a dead one does not pass for sound.
        redis::cmd("PING").exec_async(&mut connection).await?;
        Ok(Connection::Cluster(connection))
    }

    fn next_node(&self) -> &Node {
        &self.address.nodes[self.next_node.fetch_add(1, Relaxed) % self.address.nodes.len()]
    }

    fn data_client(&self, node: &Node) -> RedisResult<Client> {
        Client::open(self.info(node, &self.address.login, self.address.database))
    }

    fn info(&self, node: &Node, login: &Login, database: u32) -> ConnectionInfo {
        let mut settings = RedisConnectionInfo::default().set_db(database.into());
        if let Some(user) = &login.user {
            settings = settings.set_username(user).set_password("");
        }
        if let Some(password) = &login.password {
            settings = settings.set_password(password);
        }
        let address = socket_address(node, self.address.tls, Some(self.template.addr()));
        self.template.clone().set_addr(address).set_redis_settings(settings.set_skip_set_lib_name())
    }
}

/// The callers set the deadlines. The PING shows a frozen server or a missing password.
async fn connect(client: &Client) -> RedisResult<MultiplexedConnection> {
    let config =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
    redis::cmd("PING").exec_async(&mut connection).await?;
    Ok(connection)
}

fn tcp_settings() -> TcpSettings {
    let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(30));
    TcpSettings::default().set_nodelay(true).set_keepalive(keepalive)
}

fn socket_address(node: &Node, tls: bool, template: Option<&ConnectionAddr>) -> ConnectionAddr {
    let tls_params = match template {
        Some(ConnectionAddr::TcpTls { tls_params, .. }) => tls_params.clone(),
        _ => None,
    };
    match node.clone() {
        Node::Unix(path) => ConnectionAddr::Unix(path),
        Node::Tcp(host, port) if tls => {
            ConnectionAddr::TcpTls { host, port, insecure: false, tls_params }
        }
        Node::Tcp(host, port) => ConnectionAddr::Tcp(host, port),
    }
}

#[cfg(feature = "tls")]
fn with_tls(
    template: ConnectionInfo,
    tls: bool,
    Certificates { roots, client }: Certificates,
) -> Result<(ConnectionInfo, redis::TlsCertificates), Error> {
    use rustls::pki_types::{CertificateDer, pem::PemObject};

    // `redis` takes text without any certificate, and fails only when it connects.
    let client_pem = client.as_ref().map(|(pem, _)| pem);
    for (name, pem) in [("root_certificates", roots.as_ref()), ("client_certificate", client_pem)] {
        if let Some(pem) = pem {
            CertificateDer::from_pem_slice(pem).map_err(|error| Error::invalid(name, error))?;
        }
    }
    let client_tls =
        client.map(|(client_cert, client_key)| redis::ClientTlsConfig { client_cert, client_key });
    let certificates = redis::TlsCertificates { client_tls, root_cert: roots };
    if !tls {
        return Ok((template, certificates));
    }
    // `redis` panics without a provider. This fails, harmlessly, if the program chose its own.
    #[allow(
        deprecated,
        reason = "ring builds quickly everywhere, and a program can choose another"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client = Client::build_with_tls(template, certificates.clone())
        .map_err(|error| Error::invalid("certificates", error))?;
    Ok((client.get_connection_info().clone(), certificates))
}
