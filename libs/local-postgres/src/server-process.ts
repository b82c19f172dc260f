import { spawn, type ChildProcess, type SpawnOptions } from 'node:child_process';
import { setTimeout as sleep } from 'node:timers/promises';

const START_TIMEOUT_MS = 60_000;
const KEPT_OUTPUT_CHARACTERS = 20_000;

// Its input closes when the owner dies, even by SIGKILL, which no exit handler would see.
const WATCHDOG = `process.stdin.resume().on('close', () => process.kill(+process.argv[1], process.argv[2]))`;

export interface ServerProcessOptions extends Pick<SpawnOptions, 'cwd' | 'env' | 'uid' | 'gid'> {
  /** The signal that ends the server at once. Default: SIGKILL. */
  abortSignal?: NodeJS.Signals;
}

/** A server that never outlives the process that started it. */
export class ServerProcess {
  /** Resolves to the exit code, or to null after death by a signal. */
  readonly exited: Promise<number | null>;
  /** The end of what the server has printed. */
  output = '';
  running = true;
  private readonly child: ChildProcess;
  private readonly abortSignal: NodeJS.Signals;

  constructor(
    private readonly command: string,
    args: string[],
    { abortSignal = 'SIGKILL', ...options }: ServerProcessOptions = {},
  ) {
    this.abortSignal = abortSignal;
    // Detached, so that Ctrl-C reaches only the owner, which stops its servers in order.
    this.child = spawn(command, args, { ...options, detached: true, stdio: 'pipe' });
    const record = (text: unknown): void => {
      this.output = (this.output + String(text)).slice(-KEPT_OUTPUT_CHARACTERS);
    };
    this.child.on('error', record);
    this.child.stdout?.on('data', record);
    this.child.stderr?.on('data', record);
    const watchdog = this.child.pid === undefined ? undefined : this.watch(this.child.pid);
    this.exited = new Promise((resolve) => {
      this.child.once('close', (code) => {
        watchdog?.kill('SIGKILL');
        this.running = false;
        resolve(code);
      });
    });
  }

  /** Repeats `probe` until it resolves. If the server ends first, the error quotes its output. */
  async ready(probe: () => Promise<unknown>): Promise<this> {
    const deadline = Date.now() + START_TIMEOUT_MS;
    let cause: unknown;
    while (this.running && Date.now() < deadline) {
      try {
        await probe();
        return this;
      } catch (error) {
        cause = error;
        await sleep(50);
      }
    }
    await this.abort();
    throw new Error(`${this.command} did not start:\n${this.output}`, { cause });
  }

  signal(signal: NodeJS.Signals): void {
    this.child.kill(signal);
  }

  stop(signal: NodeJS.Signals = 'SIGTERM'): Promise<number | null> {
    this.signal(signal);
    return this.exited;
  }

  abort(): Promise<number | null> {
    return this.stop(this.abortSignal);
  }

  private watch(pid: number): ChildProcess {
    return spawn(process.execPath, ['-e', WATCHDOG, String(pid), this.abortSignal], {
      detached: true,
      stdio: ['pipe', 'ignore', 'ignore'],
    });
  }
}
