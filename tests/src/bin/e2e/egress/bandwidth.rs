//! `limits.network_rate`. A busy machine can only make a transfer slower, so each has a least time and no most.

use std::fs;
use std::io::Read;
use std::time::Instant;

use airlock_tests::network::{Network, Probe, TOKEN};
use airlock_tests::{Folder, Sandbox, noise};

use crate::{Test, test};

const RATE: usize = 128 << 10;

pub fn tests() -> Vec<Test> {
    vec![
        test!(the_cap_slows_every_kind_of_flow_and_loses_nothing).slow(),
        test!(the_cap_slows_a_builds_steps_and_downloads).slow(),
    ]
}

fn set_rate(net: &Network, rate: usize) {
    net.configure(&format!("private = ['127.0.0.1']\n[limits]\nnetwork_rate = {rate}"));
}

/// An idle sandbox may move a tenth of a second's bytes at once.
#[track_caller]
fn takes_the_time_for(bytes: usize, transfer: impl FnOnce()) {
    let start = Instant::now();
    transfer();
    let seconds = start.elapsed().as_secs_f64();
    assert!(seconds >= bytes as f64 / RATE as f64 - 0.1, "{bytes} bytes took {seconds} s");
}

fn the_cap_slows_every_kind_of_flow_and_loses_nothing() {
    let net = Network::start();
    let data = noise(1, 2 * RATE);
    fs::write(net.web.folder.join("large"), &data).unwrap();
    fs::write(net.web.folder.join("small"), "x".repeat(RATE / 8)).unwrap();
    net.secret("KEY", "--host api.test:$TLS,$OLD", TOKEN);
    let sandbox = net.sandbox("--allow api.test:* --secret KEY");
    let probe = Probe::start(&sandbox);
    sandbox.sh("$CURL -o /large http://api.test:$PLAIN/files/large");
    set_rate(&net, RATE);

    // Many short connections share one cap.
    let gets = "[Later(get, 'api.test', PLAIN, '/files/small') for _ in range(16)]";
    let lengths = format!("{{len(reply.result()) - len('200 ') for reply in {gets}}}");
    takes_the_time_for(data.len(), || assert_eq!(probe.ask(&lengths), format!("{{{}}}", RATE / 8)));

    takes_the_time_for(data.len(), || {
        probe.ask("(s := dial('api.test', RAW)).sendall(open('/large', 'rb').read()), s.close()");
        let mut uploaded = Vec::new();
        net.raw.accept().read_to_end(&mut uploaded).unwrap();
        assert!(uploaded == data);
    });

    // The server reads all of a body before it echoes any, so the two directions add up.
    let echo = "$CURL --data-binary @/large https://api.test:$TLS/echo | cmp - /large";
    takes_the_time_for(2 * data.len() - RATE / 10, || drop(sandbox.sh(echo)));
    let get = "$CURL https://api.test:$OLD/files/large | cmp - /large";
    takes_the_time_for(data.len(), || drop(sandbox.sh(get)));

    // At this rate it would take hours, so it ends only if an open connection hears of the change.
    set_rate(&net, 1 << 10);
    probe.ask("(sending := Later(lambda s: s.sendall(bytes(8 << 20)) or s.close(), dial('api.test', RAW)))");
    let mut server = net.raw.accept();
    server.read_exact(&mut [0]).unwrap();
    set_rate(&net, 0);
    assert_eq!(std::io::copy(&mut server, &mut std::io::sink()).unwrap(), (8 << 20) - 1);
}

fn the_cap_slows_a_builds_steps_and_downloads() {
    let net = Network::start();
    let data = noise(1, 4 * RATE);
    fs::write(net.web.folder.join("file"), &data).unwrap();
    set_rate(&net, RATE);
    // A build takes seconds anyway, so the times are taken inside it.
    let dockerfile = "FROM base
        RUN date +%s.%N >/times
        ADD http://api.test:$PLAIN/files/file /added
        RUN date +%s.%N >>/times && curl -sS http://api.test:$PLAIN/files/file | cmp - /added && date +%s.%N >>/times";
    let context = Folder::with("");
    fs::write(context.join("Dockerfile"), net.fill(dockerfile)).unwrap();
    let build = net.home.airlock("template build app .");
    net.with(context.inside(build), "--allow api.test:$PLAIN").ok();
    let times = Sandbox::create_in(&net.home, "--template app").sh("cat /times");
    let times: Vec<f64> = times.lines().map(|time| time.parse().unwrap()).collect();
    assert!(times[1] - times[0] > 3.8 && times[2] - times[1] > 3.8, "{times:?}");
}
