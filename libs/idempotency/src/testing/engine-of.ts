import type { INestApplicationContext } from '@nestjs/common';
import { ModulesContainer } from '@nestjs/core';
import { Engine } from '../core/engine.js';

/** Not `app.get(Engine)`: where that finds nothing, Nest ends the process. */
export function engineOf(app: INestApplicationContext, caller: string): Engine {
  if (typeof app?.select !== 'function') {
    throw new TypeError(`${caller} takes the Nest app itself, not its HTTP server.`);
  }
  for (const module of app.get(ModulesContainer).values()) {
    const engine = module.providers.get(Engine)?.instance;
    if (engine) return engine as Engine;
  }
  throw new Error(`${caller}: the app does not import IdempotencyModule.forRoot().`);
}
