import { jobTests } from './suite/jobs.js';
import { olderNestTests } from './suite/older-nest.js';
import { tcpTests } from './suite/tcp.js';
import { webhookTests } from './suite/webhook.js';

describe('a consumer over TCP', tcpTests);
describe('webhooks', webhookTests);
describe('an older Nest', olderNestTests);
describe('jobs', jobTests);
