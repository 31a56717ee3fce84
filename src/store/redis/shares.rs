//! The keys, arguments and reply of `exchange.lua`.

use bytes::Bytes;
use redis::Value::{self, Array, BulkString as Text, Int};

use super::script::{Eval, script};
use crate::store::shares::{Exchange, LIMIT_TTL, MAX_LIMIT, Share};

pub(super) fn exchange(call: &Exchange) -> Eval {
    let Exchange { namespace, claim, adaptive, .. } = call;
    let eval = Eval::new(script!("exchange"), call.shares())
        .text(call.process)
        .text(claim.holding)
        .text(claim.demand)
        .text(claim.wanted)
        .text(call.limit)
        .time(call.length)
        .time(call.turn)
        .bytes(namespace.shortages());
    let Some(adaptive) = adaptive else { return eval };
    let eval = eval
        .keys([namespace.rule()])
        .bytes(adaptive.report.clone())
        .text(adaptive.known_round)
        .text(u8::from(adaptive.wants_rule))
        .time(LIMIT_TTL);
    match &adaptive.decision {
        Some(decision) => {
            eval.text(decision.round).text(decision.limit).bytes(decision.rule.clone())
        }
        None => eval.text(0),
    }
}

pub(super) fn reply(values: &[Value]) -> Option<Share> {
    let [Int(slots), Int(limit), Int(processes), Int(is_tight), Int(round), rule, Array(reports)] =
        values
    else {
        return None;
    };
    let bytes = |value: &Value| match value {
        Text(text) => Some(Bytes::copy_from_slice(text)),
        _ => None,
    };
    Some(Share {
        slots: usize::try_from(*slots).ok()?,
        limit: usize::try_from(*limit).ok()?.clamp(1, MAX_LIMIT),
        processes: usize::try_from(*processes).ok()?,
        is_tight: *is_tight == 1,
        round: u64::try_from(*round).ok()?,
        rule: bytes(rule)?,
        reports: reports.iter().map(bytes).collect::<Option<_>>()?,
    })
}
