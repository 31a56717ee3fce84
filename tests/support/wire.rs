//! A relay in front of Redis, which counts round trips and can hold back replies or messages.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;
use tower_stampede::Store;

use super::{Redis, soon};

#[derive(Default)]
struct State {
    round_trips: usize,
    client_spoke_last: bool,
    bytes_received: usize,
    /// Replies with these bytes in them are held back.
    holding: Option<&'static str>,
    held: usize,
    /// Messages with these bytes in them are lost.
    losing: Option<&'static str>,
    is_holding_messages: bool,
    /// All that subscribers received.
    messages: String,
    /// The next reply with these bytes in it closes its connection instead of arriving.
    cutting: Option<&'static str>,
}

pub struct Wire {
    pub url: String,
    pub store: Store,
    state: watch::Sender<State>,
    _task: AbortOnDropHandle<()>,
}

impl Wire {
    pub async fn to(redis: &Redis) -> Self {
        Self::to_port(redis.port).await
    }

    pub async fn to_port(port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let store = Redis::patient_store(&url);
        let state = watch::Sender::new(State::default());
        let shared = state.clone();
        let task = tokio::spawn(async move {
            let mut relays = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                relays.spawn(relay(client, port, shared.clone()));
            }
        });
        Self { url, store, state, _task: AbortOnDropHandle::new(task) }
    }

    /// How often the client spoke again after a reply, subscriptions aside.
    pub async fn round_trips_of(&self, work: impl Future) -> usize {
        let before = self.state.borrow().round_trips;
        work.await;
        self.state.borrow().round_trips - before
    }

    pub fn bytes_received(&self) -> usize {
        self.state.borrow().bytes_received
    }

    pub fn hold_replies_with(&self, text: &'static str) {
        self.state.send_modify(|state| (state.holding, state.held) = (Some(text), 0));
    }

    pub async fn a_reply_is_held(&self) {
        soon(self.state.subscribe().wait_for(|state| state.held > 0)).await.unwrap();
    }

    pub fn release_replies(&self) {
        self.state.send_modify(|state| state.holding = None);
    }

    pub fn close_in_place_of(&self, reply: &'static str) {
        self.state.send_modify(|state| state.cutting = Some(reply));
    }

    pub fn has_closed(&self) -> bool {
        self.state.borrow().cutting.is_none()
    }

    pub fn messages(&self) -> String {
        self.state.borrow().messages.clone()
    }

    pub fn hold_messages(&self) {
        self.state.send_modify(|state| state.is_holding_messages = true);
    }

    pub fn release_messages(&self) {
        self.state.send_modify(|state| state.is_holding_messages = false);
    }

    pub fn lose_messages(&self) {
        self.lose_messages_with("");
    }

    pub fn lose_messages_with(&self, text: &'static str) {
        self.state.send_modify(|state| state.losing = Some(text));
    }
}

fn contains(bytes: &[u8], text: &str) -> bool {
    text.is_empty() || bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

async fn relay(
    mut client: TcpStream,
    port: u16,
    state: watch::Sender<State>,
) -> anyhow::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut asked, mut answered) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    let mut is_subscriber = false;
    loop {
        tokio::select! {
            len = client.read(&mut asked) => {
                let bytes = &asked[..len?];
                anyhow::ensure!(!bytes.is_empty());
                is_subscriber |= contains(bytes, "SUBSCRIBE");
                if !is_subscriber {
                    state.send_modify(|state| {
                        state.round_trips += usize::from(!state.client_spoke_last);
                        state.client_spoke_last = true;
                    });
                }
                server.write_all(bytes).await?;
            }
            len = server.read(&mut answered) => {
                let bytes = &answered[..len?];
                anyhow::ensure!(!bytes.is_empty());
                if !is_subscriber {
                    let cut = |it: &mut State| it.cutting.take_if(|it| contains(bytes, it)).is_some();
                    anyhow::ensure!(!state.send_if_modified(cut));
                    hold_if_asked(bytes, &state).await;
                } else if state.borrow().losing.is_some_and(|it| contains(bytes, it)) && contains(bytes, "message") {
                    continue;
                } else {
                    state.subscribe().wait_for(|state| !state.is_holding_messages).await?;
                    state.send_modify(|state| state.messages += &String::from_utf8_lossy(bytes));
                }
                client.write_all(bytes).await?;
            }
        }
    }
}

async fn hold_if_asked(reply: &[u8], state: &watch::Sender<State>) {
    let is_held = |state: &State| state.holding.is_some_and(|text| contains(reply, text));
    state.send_modify(|state| {
        state.held += usize::from(is_held(state));
        state.bytes_received += reply.len();
        state.client_spoke_last = false;
    });
    state.subscribe().wait_for(|state| !is_held(state)).await.unwrap();
}
