//! One listener for each address in the process, shared by its consumers and by the links that
//! wait for receipts. It closes with the last of them.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Weak};

use forebay_core::listener::Listener as Socket;
use forebay_core::tls::TlsSettings;
use forebay_core::{Cause, Fault, blocking};
use tokio::sync::Mutex;
use tokio::task::{AbortHandle, JoinHandle};
use url::Url;

use super::client::Client;
use super::routes::{Routes, SERVER_NAME};
use super::settings::{Listen, queue_url};

type Entry = (Weak<Listener>, JoinHandle<()>);

static LISTENERS: Mutex<BTreeMap<SocketAddr, Entry>> = Mutex::const_new(BTreeMap::new());

pub(super) struct Listener {
    pub routes: Arc<Routes>,
    public_url: Option<Url>,
    task: AbortHandle,
}

impl Listener {
    /// The URL of one of this machine's queues.
    pub fn url_of(&self, queue: &str) -> Option<String> {
        self.public_url.as_ref().map(|url| queue_url(url, queue).into())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub(super) async fn shared(listen: &Listen) -> Result<Arc<Listener>, Fault> {
    let (address, mut listeners) = (listen.address, LISTENERS.lock().await);
    match running(&listeners, address) {
        Some(listener) if listener.routes.listen == *listen => return Ok(listener),
        Some(listener) if listener.routes.is_in_use() => {
            return Err(Fault::halt(format!(
                "another MSMQ connection listens on {address} with other settings; stop its \
                 consumers, or use one connection for both"
            )));
        }
        _ => {}
    }
    if let Some((_, task)) = listeners.remove(&address) {
        // The port is free only once the task has gone.
        task.abort();
        let _ = task.await;
    }
    let tls = blocking(|| listen.server_config()).map_err(|error| {
        Fault::halt(format!("cannot use TLS on {address}: {error}")).because(Cause::Tls)
    })?;
    let socket = Socket::bind(address, tls).await.map_err(|error| unusable(address, &error))?;
    let public_url = listen.public_url(socket.local_addr().unwrap_or(address));
    let routes = Arc::new(Routes::new(listen.clone()));
    let served = routes.clone();
    let answer = move |request, sender| served.clone().answer(request, sender);
    let task = tokio::spawn(socket.serve(answer, std::future::pending()));
    let listener = Arc::new(Listener { routes, public_url, task: task.abort_handle() });
    // Each that asks for any port gets its own, so their settings cannot clash.
    if address.port() != 0 {
        listeners.insert(address, (Arc::downgrade(&listener), task));
    }
    Ok(listener)
}

fn running(listeners: &BTreeMap<SocketAddr, Entry>, address: SocketAddr) -> Option<Arc<Listener>> {
    listeners.get(&address).filter(|(_, task)| !task.is_finished())?.0.upgrade()
}

/// Checks that the address is free, or is held by a Forebay that is running.
pub(super) async fn test(listen: &Listen) -> Result<(), Fault> {
    let (address, listeners) = (listen.address, LISTENERS.lock().await);
    if running(&listeners, address).is_some() {
        return Ok(());
    }
    let Err(error) = Socket::bind(address, None).await.map(drop) else { return Ok(()) };
    drop(listeners);
    match error.kind() {
        ErrorKind::AddrInUse if listen.tls.is_some() => {
            tracing::warn!("{address} is in use, which is right only if Forebay is running");
            Ok(())
        }
        ErrorKind::AddrInUse if is_forebay(address).await == Some(true) => Ok(()),
        _ => Err(unusable(address, &error)),
    }
}

async fn is_forebay(mut address: SocketAddr) -> Option<bool> {
    match address {
        _ if !address.ip().is_unspecified() => {}
        SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
    }
    let url = Url::parse(&format!("http://{address}/msmq/")).ok()?;
    let response = Client::new(&url, &TlsSettings::default()).ok()?.head(&url).await.ok()?;
    Some(response.headers().get("server")? == SERVER_NAME)
}

fn unusable(address: SocketAddr, error: &std::io::Error) -> Fault {
    let what = format!("cannot listen for MSMQ on {address}: {error}");
    Fault::halt(format!("{what}; free that port, or change `listen`")).because(Cause::Network)
}
