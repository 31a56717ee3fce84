//! Sends the same random calls to the memory store and to real Redis, and compares the replies. The
//! simulation runs on the memory store, so it is only worth as much as this likeness.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use bytes::Bytes;

use super::*;

/// Nothing expires during the test.
const LONG: Duration = Duration::from_secs(3600);

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// One store, and the values that it chose and that later calls have to repeat.
struct Side {
    store: Store,
    namespace: Namespace,
    /// The key, token and epoch of each lease that was won.
    leases: Vec<(Key, Token, Bytes)>,
    positions: Vec<TagPosition>,
    last_outcome: Bytes,
}

impl Side {
    fn key(&self, rng: &mut fastrand::Rng) -> Key {
        let plain = Key::plain(self.namespace.clone(), Digest::of([rng.u8(..2)]));
        if rng.bool() { plain.sibling(Digest::of([9, rng.u8(..4)])) } else { plain }
    }

    fn exchange(&self, rng: &mut fastrand::Rng, process: Token, step: usize) -> Exchange {
        let round = rng.u64(1..=step as u64 + 1);
        let decision =
            Decision { round, limit: rng.usize(1..12), rule: format!("a {step}").into() };
        let adaptive = Adaptive {
            report: rng.choice(["", "1 2 3 4 5 ", "\0\n"]).unwrap().into(),
            known_round: rng.u64(..2),
            wants_rule: rng.bool(),
            decision: rng.bool().then_some(decision),
        };
        let claim =
            Claim { holding: rng.usize(..3), demand: rng.usize(..8), wanted: rng.usize(..12) };
        Exchange {
            namespace: self.namespace.clone(),
            process,
            claim: if rng.u8(..5) == 0 { Claim::default() } else { claim },
            limit: 7,
            length: LONG,
            // By either store's clock, this is still the first turn.
            turn: 1_000_000 * LONG,
            adaptive: (rng.u8(..4) > 0).then_some(adaptive),
        }
    }

    /// Makes one call, and returns its reply without the parts that each store chooses itself.
    async fn step(&mut self, rng: &mut fastrand::Rng, tokens: &[Token], step: usize) -> String {
        let key = self.key(rng);
        let namespace = self.namespace.clone();
        let token = tokens[step];
        let tag = Digest::of([rng.u8(..3)]);
        let old_token = tokens[rng.usize(..5)];
        let lease = self.leases.iter().rev().nth(rng.usize(..3)).cloned();
        let generation = self.store.read_generation(namespace.clone()).await.unwrap();
        let call = match (rng.u8(..17), lease) {
            (0..3, _) => {
                let found = self.store.read(key.clone(), Extent::Id).await.unwrap();
                Call::Acquire(Acquire {
                    token,
                    mode: rng
                        .choice([
                            AcquireMode::Check,
                            AcquireMode::Take,
                            AcquireMode::Take,
                            AcquireMode::Force,
                        ])
                        .unwrap(),
                    seen_entry: if rng.u8(..5) > 0 { id_of(&found.stored) } else { Bytes::new() },
                    seen_outcome: self.last_outcome.clone(),
                    key,
                    lease: LONG,
                    horizon: LONG,
                    generation,
                    is_generation_confirmed: false,
                    keep_generation: Duration::ZERO,
                })
            }
            (3..6, Some((key, token, epoch))) => {
                let entry = Entry::new(
                    Head { epoch: epoch.clone(), ..Head::default() },
                    &[step.to_string().into()],
                );
                // Each entry has its own expiry, since that decides which variant makes room.
                let keep = LONG + Duration::from_secs(1000 * rng.u64(..50) + 5 * step as u64);
                let value = (rng.u8(..4) > 0).then_some(Write {
                    variant: key.variant,
                    encoded: entry.encoded,
                    keep,
                });
                let outcome = value.is_none().then(|| (step.to_string().into(), LONG));
                let expected = if rng.u8(..8) == 0 { Generation::first() } else { generation };
                let is_checked = rng.bool() && expected.exists();
                let finish = Call::Finish(Finish {
                    generation: is_checked.then_some(GenerationCheck { expected, keep: LONG }),
                    key,
                    token,
                    epoch,
                    value,
                    indexes: Vec::new(),
                    epoch_margin: Duration::ZERO,
                    max_variants: 2,
                    remove_entry: false,
                    outcome,
                });
                if rng.u8(..4) == 0 {
                    self.store.send::<Validity>(finish.clone()).await.unwrap();
                }
                finish
            }
            (6, Some((key, token, _))) if rng.bool() => Call::Release { key, token },
            (6, Some((key, token, epoch))) => {
                Call::Renew { key: key.lease(), owner: token.with_epoch(&epoch), length: LONG }
            }
            (7, _) if rng.u8(..10) == 0 => {
                Call::Invalidate(namespace, vec![Invalidation::Clear.into()])
            }
            (7, _) => {
                let kinds = [
                    Invalidation::Tag(tag),
                    Invalidation::MarkTagStale(tag),
                    Invalidation::Resource(key.resource),
                    Invalidation::MarkStale(key.resource),
                    Invalidation::Removed(key.variant),
                ];
                let lost_as = (rng.u8(..4) == 0).then(|| Count::first(1));
                let all = rng.choose_multiple(kinds, 1 + step % 2);
                Call::Invalidate(
                    namespace,
                    all.into_iter().map(|what| Outgoing { what, lost_as }).collect(),
                )
            }
            (8, _) => {
                match self.positions.iter().rev().nth(rng.usize(..3)).filter(|_| rng.bool()) {
                    Some(&position) => {
                        Call::CheckTags { namespace, position, tags: vec![tag], keep: LONG }
                    }
                    None => Call::TagPosition { namespace, keep: LONG },
                }
            }
            (9 | 14.., _) if rng.u8(..8) == 0 => Call::Rule(namespace),
            (9 | 14.., _) => Call::Exchange(Box::new(self.exchange(rng, old_token, step))),
            (10, _) if rng.bool() => {
                Call::Lock { key: namespace.tags() + "lock", token: old_token, length: LONG }
            }
            (10, _) => Call::Unlock { key: namespace.tags() + "lock", token: old_token },
            (11, _) if rng.bool() => Call::ClearOutcome(key),
            (11, _) if rng.u8(..4) == 0 => {
                Call::SetOutcome { key, record: Bytes::from_static(b"voided"), keep: LONG }
            }
            (11, _) if rng.u8(..4) == 0 => Call::ReadEpoch(key),
            (11, _) if rng.bool() => {
                Call::KeepEpoch { key, generation: generation.epoch_prefix(), keep: LONG }
            }
            (11, _) => {
                Call::Heartbeat(Heartbeat { namespace, new_counter: 1, keep: LONG, extend: false })
            }
            (12, _) if rng.bool() => match rng.u8(..4) {
                0 => Call::NoteWrites { namespace, written: vec![tag] },
                1 => Call::LastWrite { namespace, among: vec![tag, key.resource] },
                2 => Call::KeepGeneration { namespace, keep: LONG },
                _ => Call::Epochs { namespace, resources: vec![key.resource, tag], keep: LONG },
            },
            _ => Call::Read { key, extent: Extent::Whole },
        };
        match (self.store.0.backend.call(call.clone()).await.unwrap(), call) {
            (Reply::Acquire(AcquireReply::Won { epoch, tags, .. }), Call::Acquire(call)) => {
                self.leases.push((call.key, call.token, epoch));
                self.positions.extend(tags);
                format!("won {}", tags.is_some())
            }
            (Reply::Acquire(AcquireReply::Busy { .. }), _) => "busy".to_owned(),
            (Reply::Acquire(AcquireReply::Ended { record, .. }), _) => {
                self.last_outcome = record;
                format!("ended {:?}", self.last_outcome)
            }
            (Reply::Found(Found { epoch, stored, .. }), _) => {
                let valid = |entry: Entry| {
                    Some((entry.head.validity(&epoch), entry.body))
                        .filter(|(validity, _)| *validity != Validity::Invalidated)
                };
                format!("found {:?}", Entry::decode(stored).and_then(valid))
            }
            (Reply::TagPosition(position), _) => {
                self.positions.push(position);
                "position".to_owned()
            }
            (Reply::Locked(locked), _) => format!("locked {}", locked.is_ok()),
            (Reply::Epoch(Epoch(epoch)), _) => format!("epoch {}", !epoch.is_empty()),
            (Reply::Generation(generation), _) => format!("generation {}", generation.exists()),
            (Reply::Epochs(epochs), _) => {
                format!("epochs {:?}", Vec::from_iter(epochs.iter().map(Bytes::is_empty)))
            }
            (Reply::Age(age), _) => format!("written {}", age.is_some()),
            (reply, _) => format!("{reply:?}"),
        }
    }
}

#[tokio::test]
async fn the_memory_store_replies_as_redis_does() {
    let folder = tempfile::tempdir().unwrap();
    let mut command =
        Command::new(std::env::var_os("STAMPEDE_REDIS_SERVER").unwrap_or("redis-server".into()));
    command.args(["--port", "0", "--unixsocket", "redis.sock", "--save", ""]).current_dir(&folder);
    let _server = Server(command.stdout(Stdio::null()).spawn().unwrap());
    let url = format!("redis+unix://{}/redis.sock", folder.path().display());
    let redis = Store::builder(&url).redis_timeout(Duration::from_secs(25)).build().unwrap();
    for _ in 0..2500 {
        if redis.check().await.is_ok() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }

    let mut kinds = std::collections::HashSet::new();
    for seed in 0..100 {
        let tokens: Vec<_> = (0..150).map(|_| Token::new()).collect();
        let mut sides = [Store::memory(), redis.clone()].map(|store| {
            let side = Side {
                store,
                namespace: Namespace::new(&seed.to_string()).unwrap(),
                leases: Default::default(),
                positions: Default::default(),
                last_outcome: Default::default(),
            };
            (side, fastrand::Rng::with_seed(seed))
        });
        for step in 0..tokens.len() {
            let [(memory, memory_rng), (redis, redis_rng)] = &mut sides;
            let reply = memory.step(memory_rng, &tokens, step).await;
            assert_eq!(
                reply,
                redis.step(redis_rng, &tokens, step).await,
                "seed {seed}, step {step}"
            );
            kinds.insert(
                reply
                    .chars()
                    .take_while(|letter| !letter.is_ascii_digit() && *letter != '"')
                    .collect::<String>(),
            );
        }
    }
    assert!(kinds.len() >= 21, "too few kinds of reply came up: {kinds:?}");
}
