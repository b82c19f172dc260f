// For `node --import`: gives a program of ES modules the library's CommonJS build.
import { register } from 'node:module';

const hook = `export const resolve = (name, context, next) =>
  next(name, name === 'nestjs-idempotency-keys' ? { ...context, conditions: ['require'] } : context);`;
register(`data:text/javascript,${encodeURIComponent(hook)}`);
