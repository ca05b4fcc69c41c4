#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut stream = data.into();
    while let Ok(Some(_)) = airlock_e2b::take_message::<serde_json::Value>(&mut stream) {}
});
