//! The scripts for slots and the adaptive limit, and their replies.

use std::time::Duration;

use redis::Value::{self, Array, BulkString as Text, Int};

use super::script::{Eval, Script, script};
use crate::store::{
    Adaptive, Answer, FleetState, FreeSlot, LIMIT_TTL, LimitRecord, MAX_REPORTS, Namespace,
    Occupancy, PROCESS_TTL, Report, Review, SlotsReply, TakeSlots, TimedReport,
};

pub(super) fn take(call: &TakeSlots) -> Eval {
    begin(script!("limit", "take_slots"), &call.namespace, call.adaptive.as_deref())
        .text(call.rank as u8)
        .text(call.delay.as_micros())
        .text(call.cap)
        .time(call.length)
        .texts(&call.tokens)
}

pub(super) fn free(call: &FreeSlot) -> Eval {
    begin(script!("limit", "free_slot"), &call.namespace, call.adaptive.as_deref())
        .text(call.token)
        .text(call.report.as_ref().map(encode_report).unwrap_or_default())
        .text(MAX_REPORTS)
}

/// The keys, and the arguments of `limit.lua`.
fn begin(script: &'static Script, namespace: &Namespace, adaptive: Option<&Adaptive>) -> Eval {
    let eval = Eval::new(script, namespace.slots()).keys([namespace.slot_deadlines()]);
    let Some(adaptive) = adaptive else { return eval };
    let eval = eval
        .keys([namespace.limit(), namespace.reports(), namespace.processes(), namespace.reviewed()])
        .text(adaptive.process)
        .time(PROCESS_TTL)
        .text(adaptive.last_limit)
        .time(LIMIT_TTL)
        .text(adaptive.review_pause.as_millis());
    match &adaptive.decision {
        Some(decision) => eval
            .text(decision.replaces)
            .text(decision.reviewed_at.as_micros())
            .bytes(decision.record.encode()),
        None => eval.text(0).text(0).text(""),
    }
}

fn encode_report(report: &Report) -> String {
    let answer = match report.answer {
        Answer::Value => "value",
        Answer::Declined => "declined",
        Answer::Failure => "failure",
    };
    format!("{answer} {} {} {}", report.duration.as_micros(), report.held.as_micros(), report.route)
}

pub(super) fn reply(values: &[Value]) -> Option<SlotsReply> {
    let (Int(granted), rest) = values.split_first()? else { return None };
    let fleet = match rest {
        [] => None,
        [Int(limit), Int(processes), Array(parts)] => Some(FleetState {
            limit: usize::try_from(*limit).ok()?,
            processes: usize::try_from(*processes).ok()?,
            review: review(parts).map(Box::new),
        }),
        _ => return None,
    };
    Some(SlotsReply { granted: usize::try_from(*granted).ok()?, fleet })
}

fn review(parts: &[Value]) -> Option<Review> {
    let [Int(now), Int(running), Int(has_queue), Text(record), Array(reports)] = parts else {
        return None;
    };
    Some(Review {
        now: Duration::from_micros(u64::try_from(*now).ok()?),
        slots: Occupancy { running: usize::try_from(*running).ok()?, has_queue: *has_queue == 1 },
        record: LimitRecord::decode(record),
        reports: reports.chunks(2).filter_map(decode_report).collect(),
    })
}

/// Returns `None` for junk.
fn decode_report(member_and_score: &[Value]) -> Option<TimedReport> {
    let [Text(member), Text(score)] = member_and_score else { return None };
    let micros = |text: &str| text.parse().ok().map(Duration::from_micros);
    let fields: Vec<_> = str::from_utf8(member).ok()?.splitn(7, ' ').collect();
    let [_token, running, has_queue, answer, duration, held, route] = fields[..] else {
        return None;
    };
    let answer = match answer {
        "value" => Answer::Value,
        "declined" => Answer::Declined,
        "failure" => Answer::Failure,
        _ => return None,
    };
    // Some versions of Redis write a score with an exponent.
    let ended: f64 = str::from_utf8(score).ok()?.parse().ok()?;
    Some(TimedReport {
        report: Report {
            route: route.into(),
            answer,
            duration: micros(duration)?,
            held: micros(held)?,
        },
        ended: Duration::from_micros(ended as u64),
        slots: Occupancy { running: running.parse().ok()?, has_queue: has_queue == "1" },
    })
}
