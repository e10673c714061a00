//! The core's tests. Each one runs on both back ends; CUDA is a GPU if there is one, and otherwise
//! `tests/fake_cuda`.

/// Makes a test for each back end out of functions that take a [`rig::Rig`].
macro_rules! on_both_backends {
    ($($test:ident),* $(,)?) => {
        mod cpu {
            $(#[test] fn $test() { super::$test(&crate::rig::Rig::new(tms::driver::DeviceId::Cpu)); })*
        }
        mod cuda {
            $(#[test] fn $test() { super::$test(&crate::rig::Rig::new(crate::rig::CUDA)); })*
        }
    };
}

mod allocation;
mod backups;
mod codec;
mod fairness;
mod faults;
mod fetching;
mod history;
mod in_flight;
mod ipc;
mod loading;
mod model;
mod offloading;
mod partial;
mod pressure;
#[path = "../project/mod.rs"]
mod project;
mod reading;
mod residency;
mod rig;
mod rows;
mod stitching;
mod swapping;
mod switching;
mod tags;
mod traces;
