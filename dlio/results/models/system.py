"""What the hosts are, and what they did over time."""

from dlio.documents import Model, means

Series = list[float | None] | None


class Cpu(Model):
    """A host's processors."""

    model: str | None = means("Their name.")
    architecture: str = means("Such as `x86_64`.")
    cores: int | None = means("Physical cores.")
    threads: int | None = means("Logical ones.")
    usable_threads: int | float = means("What the ranks' affinity masks and quota leave of those.")
    governor: str | None = means("Of the frequency.")


class Gpu(Model):
    """An NVIDIA GPU."""

    name: str | None = means("Its model.")
    memory_bytes: int | None = means("Its memory.")
    power_limit_watts: float | None = means("As it is enforced.")
    driver: str = means("The driver's version.")


class Interface(Model):
    """A physical network interface that is not down."""

    name: str = means("As the kernel has it.")
    bits_per_second: int | None = means("Its speed.")
    mtu: int | None = means("Its largest packet.")


class Storage(Model):
    """What lies under a folder. User names, passwords, keys and tokens become `***`."""

    file_system: str | None = means("Its type, or an object store's scheme.")
    mount_point: str | None = means("Where it is mounted.", default=None)
    source: str | None = means("The device or the server.", default=None)
    options: list[str] | None = means(
        "Of the mount, but for those that name one client, such as `clientaddr`.", default=None
    )
    size_bytes: int | None = means("Of the file system.", default=None)
    read_ahead_bytes: int | None = means("The kernel's setting for it.", default=None)
    disk_model: str | None = means("On a block device.", default=None)
    rotational: bool | None = means("Whether that spins.", default=None)
    scheduler: str | None = means("Its I/O scheduler.", default=None)


class Software(Model):
    """Versions."""

    dlio: str = means("Of dlio.")
    python: str = means("Of Python.")
    numpy: str = means("Of NumPy.")


class HostKind(Model):
    """Hosts that differ only in their names, and by up to 0.5% in memory. `dlio sysinfo` prints the same."""

    hosts: list[str] = means("Their names.")
    product: str | None = means("The maker and the model.")
    os: str | None = means("The distribution.")
    kernel: str = means("Its release.")
    cpu: Cpu = means("The processors.")
    memory_bytes: int = means("That the ranks' cgroup may use.")
    installed_memory_bytes: int | None = means("The host's.", default=None)
    gpus: list[Gpu] | None = means("`null` without a driver that answers.")
    network: list[Interface] = means("The interfaces.")
    data: Storage | None = means("Under the dataset, if the run uses it.")
    checkpoints: Storage | None = means("Under the checkpoints.")
    software: Software = means("What ran.")


class GpuMonitor(Model):
    """One GPU over time."""

    use_percent: Series = means("The share of the time in which a kernel ran.", default=None)
    memory_bytes: Series = means("In use.", default=None)
    power_watts: Series = means("Drawn.", default=None)


class HostMonitor(Model):
    """One host over time. All series have one length. What could not be measured is `null`."""

    host: str = means("Its name.")
    started: str = means("In UTC.")
    samples_per_point: int = means(
        "A series has at most 512 points, and with over 16 hosts fewer, down to 16. Beyond that, a point holds the "
        "largest of so many sizes, or the mean of so many other figures."
    )
    seconds: Series = means("Since `started`. A point stands for the time since the one before.", default=None)
    cpu_percent: Series = means("The share of all the host's cores that was busy.", default=None)
    iowait_percent: Series = means("The share that was idle with disk I/O pending.", default=None)
    disk_read_bytes_per_second: Series = means(
        "Over the host's disks. RAID and LVM are not counted twice.", default=None
    )
    disk_write_bytes_per_second: Series = means("The same, written.", default=None)
    network_receive_bytes_per_second: Series = means(
        "Over its physical interfaces, or a container's own. Loopback and RDMA are not counted.", default=None
    )
    network_send_bytes_per_second: Series = means("The same, sent.", default=None)
    process_cpu_percent: Series = means(
        "Summed over the host's ranks and their `DataLoader` workers, as `top` gives it: 100% is one core.",
        default=None,
    )
    memory_used_bytes: Series = means("The host's memory that is not available.", default=None)
    page_cache_bytes: Series = means("Its page cache.", default=None)
    process_virtual_bytes: Series = means("Of the same processes.", default=None)
    process_resident_bytes: Series = means("Of the same processes.", default=None)
    process_shared_bytes: Series = means("Of the same processes.", default=None)
    gpus: list[GpuMonitor] | None = means("Every NVIDIA GPU of the host, in `nvidia-smi`'s order.", default=None)
