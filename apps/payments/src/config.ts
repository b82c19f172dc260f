export interface Secrets {
  /** With none, every webhook is refused. */
  webhookSecret?: string;
  /** The first seals the stored answers, and all open them. With none, they are not sealed. */
  encryptionKeys?: string[];
}

/** The app's settings. A class, so that it is also its own injection token. */
export class Config {
  readonly host = process.env.HOST || '127.0.0.1';
  readonly port = integerFromEnv('PORT', 3000, 1, 65_535);
  readonly requestTimeoutMs = integerFromEnv('REQUEST_TIMEOUT_MS', 15_000, 1, 600_000);
  readonly processorLatencyMs = integerFromEnv('PROCESSOR_LATENCY_MS', 300, 0, 60_000);
  readonly resumeAfterMs = integerFromEnv('RESUME_AFTER_MS', 60_000, 1, 86_400_000);
  readonly webhookSecret?: string;
  readonly encryptionKeys?: string[];

  constructor(
    readonly databaseUrl: string,
    fallback: Secrets = {},
  ) {
    const { PROCESSOR_WEBHOOK_SECRET: secret, ENCRYPTION_KEYS: keys } = process.env;
    this.webhookSecret = secret || fallback.webhookSecret;
    this.encryptionKeys = keys ? keys.split(',').map((key) => key.trim()) : fallback.encryptionKeys;
  }

  get origin(): string {
    return `http://${this.host.includes(':') ? `[${this.host}]` : this.host}:${this.port}`;
  }
}

export function requireDatabaseUrl(): string {
  const url = process.env.DATABASE_URL;
  if (!url) {
    throw new Error("Set DATABASE_URL. While `npm start` runs, it prints its private database's.");
  }
  if (!/^postgres(ql)?:\/\//.test(url)) throw new Error('DATABASE_URL must start with postgres://');
  return url;
}

function integerFromEnv(name: string, fallback: number, min: number, max: number): number {
  const text = process.env[name];
  if (!text) return fallback;
  if (!/^\d+$/.test(text) || Number(text) < min || Number(text) > max) {
    const found = JSON.stringify(text);
    throw new Error(`${name} must be an integer from ${min} to ${max}, not ${found}`);
  }
  return Number(text);
}
