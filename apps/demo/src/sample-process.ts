import { freePort, ServerProcess } from '../../../libs/local-postgres/src/index.js';
import { post, type Call } from './api-client.js';
import { DIE_AT, type Boundary } from './boundaries.js';

// From the package's root, where npm runs its scripts.
const DEMO_SERVER = 'build/apps/demo/src/server.js';

/** The payments app as a process of its own, on a port that it keeps across restarts. */
export class SampleProcess {
  server!: ServerProcess;

  private constructor(
    private readonly port: number,
    private readonly env: NodeJS.ProcessEnv,
    private readonly script: string,
  ) {}

  static async start(env: NodeJS.ProcessEnv, script = DEMO_SERVER): Promise<SampleProcess> {
    const sample = new SampleProcess(await freePort(), env, script);
    await sample.restart();
    return sample;
  }

  get origin(): string {
    return `http://127.0.0.1:${this.port}`;
  }

  /** Starts the process, after killing it if it still runs. */
  async restart(): Promise<void> {
    await this.server?.abort();
    // None of the caller's settings, least of all a DATABASE_URL, may leak in.
    const env = { PATH: process.env.PATH, PORT: String(this.port), ...this.env };
    this.server = new ServerProcess(process.execPath, [this.script], { env });
    await this.server.ready(() => fetch(this.origin, { method: 'HEAD' }));
  }

  /** What `unfinished()` lists, as JSON. */
  async unfinished(): Promise<{ key: string; steps: { key: string; result?: unknown }[] }[]> {
    const { status, text } = await post(this.origin, { path: '/demo/unfinished', body: {} });
    if (status !== 201) throw new Error(`unfinished() answered ${status}:\n${this.server.output}`);
    return JSON.parse(text) as [];
  }

  /** Sends a call that the process dies in. */
  async dieDuring(call: Call, boundary: Boundary): Promise<void> {
    const headers = { ...call.headers, [DIE_AT]: boundary };
    const answer = await post(this.origin, { ...call, headers }).catch(() => undefined);
    if (answer) throw new Error(`The process lived to answer ${answer.status}: ${answer.text}`);
    await this.server.abort();
  }
}
