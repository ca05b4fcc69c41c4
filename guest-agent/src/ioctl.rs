//! Safe wrappers for the ioctls that the agent needs.

#![allow(unsafe_code)]

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use libc::__c_anonymous_ifr_ifru as IfreqValue;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

const MAX_ENTROPY_BYTES: usize = 64;

/// The kernel's `rand_pool_info`, with a buffer of a fixed size.
#[repr(C)]
struct RandPoolInfo {
    entropy_bits: libc::c_int,
    len: libc::c_int,
    bytes: [u8; MAX_ENTROPY_BYTES],
}

/// The kernel's `blkpg_partition`, whose two names are unused.
#[repr(C)]
struct Partition {
    start: u64,
    length: u64,
    number: libc::c_int,
    names: [u8; 128],
}

/// The kernel's `blkpg_ioctl_arg`.
#[repr(C)]
struct PartitionRequest<'a> {
    operation: libc::c_int,
    flags: libc::c_int,
    len: libc::c_int,
    partition: &'a Partition,
}

mod raw {
    use libc::{c_int, ifreq, rtentry};
    use nix::{
        ioctl_none, ioctl_readwrite, ioctl_readwrite_bad, ioctl_write_int_bad, ioctl_write_ptr,
        ioctl_write_ptr_bad, request_code_none, request_code_write,
    };

    /// The size in this request's number leaves out the buffer at the end of `rand_pool_info`.
    const RNDADDENTROPY: libc::Ioctl = request_code_write!(b'R', 0x03, size_of::<[c_int; 2]>());

    ioctl_write_ptr_bad!(rndaddentropy, RNDADDENTROPY, crate::ioctl::RandPoolInfo);
    ioctl_none!(rndreseedcrng, b'R', 0x07);
    ioctl_readwrite!(fifreeze, b'X', 119, c_int);
    ioctl_readwrite!(fithaw, b'X', 120, c_int);
    ioctl_write_ptr!(ext4_resize_fs, b'f', 16, u64);
    ioctl_write_ptr_bad!(blkpg, request_code_none!(0x12, 105), crate::ioctl::PartitionRequest<'_>);
    ioctl_write_ptr_bad!(fionbio, libc::FIONBIO, c_int);
    ioctl_write_int_bad!(tiocsctty, libc::TIOCSCTTY);
    ioctl_readwrite_bad!(tunsetiff, libc::TUNSETIFF, ifreq);
    ioctl_readwrite_bad!(siocsifflags, libc::SIOCSIFFLAGS, ifreq);
    ioctl_readwrite_bad!(siocsifaddr, libc::SIOCSIFADDR, ifreq);
    ioctl_readwrite_bad!(siocsifmtu, libc::SIOCSIFMTU, ifreq);
    ioctl_write_ptr_bad!(siocaddrt, libc::SIOCADDRT, rtentry);
}

/// Mixes `entropy` into the kernel's pool, and makes the very next `getrandom` depend on it.
pub fn reseed(random: impl AsFd, entropy: &[u8]) -> io::Result<()> {
    let fd = random.as_fd().as_raw_fd();
    let len = entropy.len().min(MAX_ENTROPY_BYTES);
    let mut info = RandPoolInfo {
        entropy_bits: 8 * len as libc::c_int,
        len: len as libc::c_int,
        bytes: [0; MAX_ENTROPY_BYTES],
    };
    info.bytes[..len].copy_from_slice(&entropy[..len]);
    // SAFETY: `info` has the kernel's layout, and its buffer holds at least `len` bytes.
    unsafe { raw::rndaddentropy(fd, &info) }?;
    // SAFETY: the request takes no argument.
    unsafe { raw::rndreseedcrng(fd) }?;
    Ok(())
}

pub fn set_frozen(file_system: impl AsFd, frozen: bool) -> io::Result<()> {
    let request = if frozen { raw::fifreeze } else { raw::fithaw };
    // SAFETY: both requests ignore their argument.
    unsafe { request(file_system.as_fd().as_raw_fd(), &mut 0) }?;
    Ok(())
}

pub fn resize_ext4(file_system: impl AsFd, blocks: u64) -> io::Result<()> {
    // SAFETY: the request reads one `u64`.
    unsafe { raw::ext4_resize_fs(file_system.as_fd().as_raw_fd(), &blocks) }?;
    Ok(())
}

/// Gives a range of a drive's bytes a device of its own. Nothing is written to the drive.
pub fn add_partition(drive: impl AsFd, number: usize, start: u64, length: u64) -> io::Result<()> {
    const BLKPG_ADD_PARTITION: libc::c_int = 1;
    change_partition(drive, BLKPG_ADD_PARTITION, number, start, length)
}

/// This fails with `EBUSY` while the partition is mounted or open.
pub fn remove_partition(drive: impl AsFd, number: usize) -> io::Result<()> {
    const BLKPG_DEL_PARTITION: libc::c_int = 2;
    change_partition(drive, BLKPG_DEL_PARTITION, number, 0, 0)
}

fn change_partition(
    drive: impl AsFd,
    operation: libc::c_int,
    number: usize,
    start: u64,
    length: u64,
) -> io::Result<()> {
    let partition = &Partition { start, length, number: number as libc::c_int, names: [0; 128] };
    let request =
        PartitionRequest { operation, flags: 0, len: size_of::<Partition>() as libc::c_int, partition };
    // SAFETY: both structs have the kernel's layout, and it only reads them.
    unsafe { raw::blkpg(drive.as_fd().as_raw_fd(), &request) }?;
    Ok(())
}

/// Sets `O_NONBLOCK` in one system call, where `fcntl` takes two.
pub fn set_nonblocking(fd: impl AsFd) -> io::Result<()> {
    // SAFETY: the request reads one `int`.
    unsafe { raw::fionbio(fd.as_fd().as_raw_fd(), &1) }?;
    Ok(())
}

/// This doesn't allocate, so a child that shares the agent's memory may call it.
pub fn set_controlling_terminal(terminal: impl AsFd) -> nix::Result<()> {
    // SAFETY: the request takes a number, not a pointer.
    unsafe { raw::tiocsctty(terminal.as_fd().as_raw_fd(), 0) }.map(drop)
}

fn interface_name(interface: &str) -> [libc::c_char; libc::IFNAMSIZ] {
    let mut name = [0; libc::IFNAMSIZ];
    for (slot, byte) in name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *slot = byte as libc::c_char;
    }
    name
}

fn ifreq(interface: &str, value: IfreqValue) -> libc::ifreq {
    libc::ifreq { ifr_name: interface_name(interface), ifr_ifru: value }
}

fn socket_address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    // The first two bytes are the port.
    sa_data[2..6].copy_from_slice(&address.octets().map(|byte| byte as libc::c_char));
    libc::sockaddr { sa_family: libc::AF_INET as u16, sa_data }
}

/// The kernel takes interface and route ioctls on any socket of the address family.
fn control_socket() -> nix::Result<OwnedFd> {
    socket(AddressFamily::Inet, SockType::Datagram, SockFlag::empty(), None)
}

pub fn bring_up(interface: &str) -> io::Result<()> {
    let socket = control_socket()?;
    let mut request = ifreq(interface, IfreqValue { ifru_flags: (libc::IFF_UP | libc::IFF_RUNNING) as i16 });
    // SAFETY: the kernel uses only the name and the flags, and both are set.
    unsafe { raw::siocsifflags(socket.as_raw_fd(), &mut request) }?;
    Ok(())
}

pub fn create_tun(device: impl AsFd, interface: &str) -> io::Result<()> {
    let flags = libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    let mut request = ifreq(interface, IfreqValue { ifru_flags: flags as i16 });
    // SAFETY: the kernel uses only the name and the flags, and both are set.
    unsafe { raw::tunsetiff(device.as_fd().as_raw_fd(), &mut request) }?;
    Ok(())
}

/// Sets the interface's address and MTU, brings it up, and adds a default route through it.
pub fn configure_default_interface(interface: &str, address: Ipv4Addr, mtu: usize) -> io::Result<()> {
    let socket = control_socket()?;
    let mut request = ifreq(interface, IfreqValue { ifru_addr: socket_address(address) });
    // SAFETY: the kernel uses only the name and the address, and both are set.
    unsafe { raw::siocsifaddr(socket.as_raw_fd(), &mut request) }?;
    let mut request = ifreq(interface, IfreqValue { ifru_mtu: mtu as libc::c_int });
    // SAFETY: the kernel uses only the name and the MTU, and both are set.
    unsafe { raw::siocsifmtu(socket.as_raw_fd(), &mut request) }?;
    bring_up(interface)?;

    let mut name = interface_name(interface);
    // SAFETY: an `rtentry` holds only numbers and a raw pointer, so zeros are valid.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_flags = libc::RTF_UP;
    route.rt_dev = name.as_mut_ptr();
    // SAFETY: the name that `route` points to outlives the call.
    unsafe { raw::siocaddrt(socket.as_raw_fd(), &route) }?;
    Ok(())
}
