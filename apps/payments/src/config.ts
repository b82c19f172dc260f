/** The app's settings. A class, so that it is also its own injection token. */
export class Config {
  readonly host = process.env.HOST || '127.0.0.1';
  readonly port = integerFromEnv('PORT', 3000, 65_535);
  readonly requestTimeoutMs = integerFromEnv('REQUEST_TIMEOUT_MS', 15_000, 600_000);

  constructor(
    readonly databaseUrl: string,
    /** With none, every webhook is refused. */
    readonly webhookSecret = process.env.PROCESSOR_WEBHOOK_SECRET,
  ) {}
}

export function requireDatabaseUrl(): string {
  const url = process.env.DATABASE_URL;
  if (!url) {
    throw new Error("Set DATABASE_URL. While `npm start` runs, it prints its private database's.");
  }
  if (!/^postgres(ql)?:\/\//.test(url)) throw new Error('DATABASE_URL must start with postgres://');
  return url;
}

function integerFromEnv(name: string, fallback: number, max: number): number {
  const text = process.env[name];
  if (!text) return fallback;
  if (!/^[1-9]\d*$/.test(text) || Number(text) > max) {
    throw new Error(`${name} must be an integer from 1 to ${max}, not ${JSON.stringify(text)}`);
  }
  return Number(text);
}
