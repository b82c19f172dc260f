import { Module } from '@nestjs/common';
import { APP_FILTER } from '@nestjs/core';
import { ProcessorErrorFilter } from './processor-error.filter.js';
import { SimulatedProcessor } from './simulated-processor.js';

@Module({
  providers: [SimulatedProcessor, { provide: APP_FILTER, useClass: ProcessorErrorFilter }],
  exports: [SimulatedProcessor],
})
export class ProcessorModule {}
