import { Activity } from './async.js';
import { Codec } from './codec/codec.js';
import { InFlight } from './in-flight.js';
import { contained } from './log.js';
import type { IdempotencyModuleOptions } from './options.js';
import { Vault } from './sealing.js';
import type { IdempotencyStore } from './store.js';
import { WaitingRoom } from './waiting-room.js';

/** What all executions of one app share. */
export class Engine {
  readonly waitingRoom = new WaitingRoom();
  readonly activity = new Activity();
  readonly codec = new Codec();
  readonly inFlight: InFlight;
  readonly vault: Vault;
  /** The `@Resumable()` methods by name, once the app has started. */
  resumables?: Map<string, (...args: unknown[]) => unknown>;
  private readonly stopper = new AbortController();
  readonly stopping: AbortSignal = this.stopper.signal;
  private opening?: Promise<IdempotencyStore>;
  private draining?: Promise<void>;

  constructor(
    private readonly openStore: () => Promise<IdempotencyStore>,
    readonly options: IdempotencyModuleOptions,
  ) {
    this.inFlight = new InFlight(options.maxInFlight);
    this.vault = new Vault(options.encryption === false ? undefined : options.encryption);
  }

  /** Opens on first use, because a hybrid app consumes messages before `onModuleInit`. */
  store(): Promise<IdempotencyStore> {
    return (this.opening ??= this.openStore().catch((error: unknown) => {
      this.opening = undefined;
      throw error;
    }));
  }

  /** Runs the app's code without holding up a request; shutdown waits for it. */
  runInBackground(what: string, callback: () => unknown): void {
    this.activity.begin();
    void contained(what, callback).then(() => this.activity.end());
  }

  /** Turns new work away and waits for the rest, so that TypeORM closes an idle pool. */
  drain(): Promise<void> {
    return (this.draining ??= this.stop());
  }

  private async stop(): Promise<void> {
    this.stopper.abort();
    await this.activity.idle();
    await (await this.opening)?.close?.();
  }
}
