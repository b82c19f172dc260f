import { execFileSync } from 'node:child_process';
import { existsSync, statSync } from 'node:fs';
import { createRequire } from 'node:module';
import { resolve } from 'node:path';

const SCHEMA = 'test/layers/schema.prisma';
const GENERATED = resolve('build/prisma/index.js');

/** Keeps Prisma's command line from asking for news of itself. */
export const QUIET_PRISMA = { CHECKPOINT_DISABLE: '1', PRISMA_HIDE_UPDATE_MESSAGE: '1' };

/** Generates the client's class, unless that is up to date. */
export function prismaClientClass() {
  const sources = [SCHEMA, 'node_modules/@prisma/client/package.json'];
  const isOlder = (source) => statSync(source).ctimeMs < statSync(GENERATED).mtimeMs;
  if (!existsSync(GENERATED) || !sources.every(isOlder)) {
    // Generating needs no schema engine, but would download one that is missing.
    const env = { ...process.env, ...QUIET_PRISMA, PRISMA_SCHEMA_ENGINE_BINARY: process.execPath };
    execFileSync('node_modules/.bin/prisma', ['generate', '--schema', SCHEMA], { env });
  }
  return createRequire(GENERATED)(GENERATED).PrismaClient;
}
